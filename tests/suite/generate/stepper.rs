//! `Stepper`, compared with the burn module.

use std::ops::ControlFlow;

use charrnn::burn::tensor::activation::softmax;
use charrnn::burn::tensor::{Device, Int, Tensor, TensorData};
use charrnn::{
    BackendChoice, BackendKind, Cell, DeviceOptions, Error, Length, Model, Precision, Stepper,
    Text, TrainOptions,
};

use crate::common::{Sandbox, generate_prose};

#[test]
fn stepper_and_burn_module_give_the_same_probabilities_and_states() {
    let device = DeviceOptions {
        backend: BackendChoice::Only(BackendKind::Cpu),
        precision: Precision::F32,
        ..Default::default()
    };
    for cell in [Cell::Lstm, Cell::Gru] {
        let options = TrainOptions {
            texts: vec![Text::Memory(generate_prose(100))],
            cell: Some(cell),
            hidden: Some(21),
            length: Some(Length::Steps(20)),
            device: device.clone(),
            ..Default::default()
        };
        let model = charrnn::train(&options, |_| ControlFlow::Continue(()))
            .unwrap()
            .model;

        let mut stepper = model.stepper(&device).unwrap();
        let stepped: Vec<f32> = "The cat"
            .chars()
            .flat_map(|char| stepper.step(char).unwrap())
            .collect();
        let tokens: Vec<i32> = "The cat"
            .chars()
            .map(|char| model.vocabulary().binary_search(&char).unwrap() as i32)
            .collect();
        let tokens = Tensor::<2, Int>::from_data(TensorData::new(tokens, [1, 7]), &Device::flex());
        let (logits, states) = model.to_burn(&Device::flex()).forward(tokens, Vec::new());
        let is_close = |expected: TensorData, actual: &[f32]| {
            expected.iter::<f32>().count() == actual.len()
                && expected
                    .iter::<f32>()
                    .zip(actual)
                    .all(|(a, b)| (a - b).abs() < 1e-5)
        };
        assert!(is_close(softmax(logits, 2).into_data(), &stepped));
        assert!(is_close(
            states[1].hidden.clone().into_data(),
            &stepper.layers[1].hidden
        ));

        assert!(matches!(stepper.step('§'), Err(Error::Text(_))));
        assert!(stepper.step('a').is_ok());
        stepper.layers[0].hidden.pop();
        assert!(matches!(stepper.step('a'), Err(Error::Usage(_))));
    }
}

#[test]
fn stepper_layers_carry_the_ngram_context() {
    let sandbox = Sandbox::new();
    sandbox.train("prose.txt --steps 100 --ngrams 500");
    let model = Model::load(sandbox.path("model.safetensors")).unwrap();
    assert!(model.ngrams() > 0);
    let mut stepper = model.stepper(&DeviceOptions::default()).unwrap();
    let read_text = |stepper: &mut Stepper, text: &str| -> Vec<Vec<f32>> {
        text.chars()
            .map(|char| stepper.step(char).unwrap())
            .collect()
    };
    let from_zero = read_text(&mut stepper, "The c");
    let saved_layers = stepper.layers.clone();
    let continued = read_text(&mut stepper, "at sees");

    stepper.layers = saved_layers;
    assert_eq!(read_text(&mut stepper, "at sees"), continued);
    read_text(&mut stepper, " a cat.\n");
    for layer in &mut stepper.layers {
        layer.hidden.fill(0.0);
        layer.cell.fill(0.0);
    }
    assert_eq!(read_text(&mut stepper, "The c"), from_zero);
}
