//! A table of inputs and the plans that they must give.

use std::time::Duration;

use super::*;
use crate::train::options::Preset;

const CPU: DeviceCapacity = DeviceCapacity {
    throughput: 4e10,
    saturating_batch_size: 32,
    max_batch_size: MAX_BATCH_SIZE,
};

fn create_stats(train_chars: usize, is_prose: bool) -> DatasetStats {
    DatasetStats {
        train_chars,
        has_validation: true,
        alphabet_size: 65,
        vocab_size: 65,
        is_prose,
        is_short_list: false,
        ngram_rows: usize::from(is_prose),
        pretrained: None,
    }
}

fn create_options(length: Length) -> TrainOptions {
    TrainOptions {
        length: Some(length),
        ..TrainOptions::default()
    }
}

/// Formats the shape, the batch, the steps of the cycle and of the schedule, and the rest.
fn format_plan(plan: &Plan) -> String {
    let values = &plan.hyperparameters;
    let OptimizerConfig {
        lr, weight_decay, ..
    } = values.optimizer_config;
    let [cycle, total] = [
        plan.schedule.estimate_cycle_steps_left(None),
        plan.schedule.estimate_steps_left(None),
    ]
    .map(|steps| steps.map_or("timed".to_owned(), |steps| steps.to_string()));
    format!(
        "{}, batch {}×{}, steps {cycle}/{total}, lr {lr}, decay {weight_decay}, dropout {}",
        values.shape, values.batch_size, values.seq_len, values.dropout
    )
}

#[test]
fn new_runs_get_the_expected_plans() {
    let (prose, code, story) = (
        create_stats(1_000_000, true),
        create_stats(1_000_000, false),
        create_stats(100_000, false),
    );
    let unvalidated_story = DatasetStats {
        has_validation: false,
        ..story
    };
    let pretrained = PretrainedStats {
        shape: choose_default_shape(&code, Preset::Best),
        domain_shift: DomainShift(0.0),
    };
    let fine_tune = DatasetStats {
        pretrained: Some(pretrained),
        ..story
    };
    let gpu = DeviceCapacity {
        throughput: 1e13,
        saturating_batch_size: 1024,
        ..CPU
    };
    let small_cpu = DeviceCapacity {
        max_batch_size: 5,
        ..CPU
    };
    let default = TrainOptions::default();
    let best = TrainOptions {
        preset: Preset::Best,
        ..default.clone()
    };
    let overrides = TrainOptions {
        lr: Some(0.5),
        batch_size: BatchSize::Fixed(7),
        ..default.clone()
    };
    let long = create_options(Length::Epochs(40.0));
    let steps = create_options(Length::Steps(100));
    let minute = create_options(Length::Time(Duration::from_secs(60)));

    #[rustfmt::skip]
    let table = [
        (prose, &default, CPU, "LSTM 1×128, batch 32×32, steps 977/977, lr 0.023, decay 0.044, dropout 0"),
        (prose, &default, gpu, "LSTM 1×128, batch 64×32, steps 489/489, lr 0.034, decay 0.06, dropout 0"),
        (prose, &default, small_cpu, "LSTM 1×128, batch 5×32, steps 6250/6250, lr 0.0084, decay 0.019, dropout 0"),
        (prose, &best, CPU, "LSTM 1×320, batch 48×64, steps 2279/2279, lr 0.029, decay 0.086, dropout 0"),
        (prose, &overrides, CPU, "LSTM 1×128, batch 7×32, steps 4465/4465, lr 0.5, decay 0.022, dropout 0"),
        (prose, &long, CPU, "LSTM 1×128, batch 128×64, steps 1465/4883, lr 0.047, decay 0.14, dropout 0.03"),
        (code, &default, CPU, "LSTM 2×160, batch 32×64, steps 1465/1465, lr 0.046, decay 0.036, dropout 0"),
        (code, &steps, CPU, "LSTM 2×160, batch 8×64, steps 100/100, lr 0.052, decay 0.064, dropout 0"),
        (code, &minute, CPU, "LSTM 2×160, batch 48×64, steps timed/timed, lr 0.047, decay 0.053, dropout 0.03"),
        (code, &minute, gpu, "LSTM 2×320, batch 416×64, steps 451/timed, lr 0.084, decay 0.25, dropout 0.09"),
        (story, &default, CPU, "LSTM 2×160, batch 16×64, steps 1172/1172, lr 0.052, decay 0.16, dropout 0.09"),
        (story, &long, CPU, "LSTM 2×160, batch 16×64, steps 1172/3907, lr 0.052, decay 0.16, dropout 0.09"),
        (story, &minute, CPU, "LSTM 2×160, batch 16×64, steps 1172/timed, lr 0.052, decay 0.16, dropout 0.09"),
        (unvalidated_story, &long, CPU, "LSTM 2×160, batch 48×64, steps 1303/1303, lr 0.091, decay 0.27, dropout 0.19"),
        (fine_tune, &default, CPU, "LSTM 2×320, batch 16×64, steps 352/352, lr 0.0065, decay 0.078, dropout 0.11"),
    ];
    let actual = table.map(|(stats, options, device, _)| {
        format_plan(&build_training_plan(&stats, options, device, None))
    });
    assert_eq!(actual, table.map(|(.., expected)| expected));
}

#[test]
fn checkpoints_continue_restart_and_extend() {
    let stats = create_stats(100_000, false);
    let new_run = TrainOptions {
        dropout: Some(0.5),
        ..create_options(Length::Steps(20_000))
    };
    let mut plan = build_training_plan(&stats, &new_run, CPU, None);
    let (resume, extend) = (TrainOptions::default(), create_options(Length::Steps(50)));

    // Each row takes some steps, and then plans from the checkpoint.
    #[rustfmt::skip]
    let table = [
        (100, &resume, "LSTM 2×160, batch 16×64, steps 1072/19900, lr 0.052, decay 0.16, dropout 0.5"),
        (1072, &resume, "LSTM 2×160, batch 16×64, steps 2344/18828, lr 0.052, decay 0.16, dropout 0.5"),
        (2344, &resume, "LSTM 2×160, batch 16×64, steps 7032/16484, lr 0.043, decay 0.19, dropout 0.5"),
        (7032, &resume, "LSTM 2×160, batch 16×64, steps 9452/9452, lr 0.035, decay 0.23, dropout 0.5"),
        (9452, &extend, "LSTM 2×160, batch 16×64, steps 50/50, lr 0.035, decay 0.23, dropout 0.5"),
    ];
    let actual = table.map(|(step_count, options, _)| {
        plan.step += step_count;
        plan.schedule.steps_done += step_count;
        plan = build_training_plan(&stats, options, CPU, Some(&plan));
        format_plan(&plan)
    });
    assert_eq!(actual, table.map(|(.., expected)| expected));
}
