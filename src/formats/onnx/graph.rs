//! Builds an ONNX graph, node by node. Values are identified by name.

use std::ops::Range;

use super::proto::{
    AttributeProto, AttributeType, DataType, DimensionProto, GraphProto, NodeProto, TensorProto,
    TensorShapeProto, TensorTypeProto, TypeProto, ValueInfoProto,
};

/// The element type of a constant.
pub trait Element: bytemuck::Pod {
    const TYPE: DataType;
}

impl Element for f32 {
    const TYPE: DataType = DataType::Float;
}

impl Element for i8 {
    const TYPE: DataType = DataType::Int8;
}

impl Element for i32 {
    const TYPE: DataType = DataType::Int32;
}

impl Element for i64 {
    const TYPE: DataType = DataType::Int64;
}

/// One axis of an input or output.
#[derive(Clone, Copy)]
pub enum Axis {
    Fixed(usize),
    /// A dynamic axis, whose length the caller chooses.
    Named(&'static str),
}

pub const TIME: Axis = Axis::Named("time");
pub const BATCH: Axis = Axis::Named("batch");

pub fn create_int_attribute(name: &str, value: usize) -> AttributeProto {
    AttributeProto {
        name: name.into(),
        int: Some(value as i64),
        attribute_type: AttributeType::Int as i32,
        ..Default::default()
    }
}

pub fn create_graph_attribute(name: &str, graph: Graph) -> AttributeProto {
    AttributeProto {
        name: name.into(),
        graph: Some(graph.finish()),
        attribute_type: AttributeType::Graph as i32,
        ..Default::default()
    }
}

fn create_value_info(name: &str, data_type: DataType, axes: &[Axis]) -> ValueInfoProto {
    let mut shape = TensorShapeProto::default();
    for axis in axes {
        let mut dimension = DimensionProto::default();
        match *axis {
            Axis::Fixed(len) => dimension.dim_value = Some(len as i64),
            Axis::Named(name) => dimension.dim_param = Some(name.into()),
        }
        shape.dim.push(dimension);
    }
    let tensor_type = TensorTypeProto {
        elem_type: data_type as i32,
        shape: Some(shape),
    };
    ValueInfoProto {
        name: name.into(),
        value_type: Some(TypeProto {
            tensor_type: Some(tensor_type),
        }),
    }
}

pub struct Graph {
    proto: GraphProto,
    /// The number of generated names.
    name_count: usize,
}

impl Graph {
    /// Creates an empty graph. Generated names start with `name`, so a subgraph needs a different
    /// one.
    pub fn new(name: &str) -> Self {
        Self {
            proto: GraphProto {
                name: name.into(),
                ..Default::default()
            },
            name_count: 0,
        }
    }

    pub fn finish(self) -> GraphProto {
        self.proto
    }

    fn generate_name(&mut self, kind: &str) -> String {
        self.name_count += 1;
        format!("{}_{kind}_{}", self.proto.name, self.name_count)
    }

    pub fn add_input(&mut self, name: &str, data_type: DataType, axes: &[Axis]) -> String {
        self.proto
            .input
            .push(create_value_info(name, data_type, axes));
        name.into()
    }

    /// Adds `value` as the next output, named `name`.
    pub fn add_output(&mut self, name: &str, value: &str, data_type: DataType, axes: &[Axis]) {
        self.proto.node.push(NodeProto {
            input: vec![value.into()],
            output: vec![name.into()],
            op_type: "Identity".into(),
            attribute: Vec::new(),
        });
        self.proto
            .output
            .push(create_value_info(name, data_type, axes));
    }

    pub fn add_constant<T: Element>(&mut self, dims: &[usize], values: &[T]) -> String {
        assert_eq!(dims.iter().product::<usize>(), values.len());
        let name = self.generate_name("constant");
        self.proto.initializer.push(TensorProto {
            dims: dims.iter().map(|len| *len as i64).collect(),
            data_type: T::TYPE as i32,
            name: name.clone(),
            raw_data: bytemuck::cast_slice(values).to_vec(),
        });
        name
    }

    pub fn add_scalar(&mut self, value: impl Element) -> String {
        self.add_constant(&[], &[value])
    }

    pub fn add_vector(&mut self, values: &[impl Element]) -> String {
        self.add_constant(&[values.len()], values)
    }

    /// Adds a node and returns the names of its outputs. An empty input name omits an optional
    /// input.
    pub fn add_node(
        &mut self,
        operator: &str,
        inputs: &[&str],
        attributes: Vec<AttributeProto>,
        output_count: usize,
    ) -> Vec<String> {
        let outputs: Vec<String> = (0..output_count)
            .map(|_| self.generate_name(operator))
            .collect();
        self.proto.node.push(NodeProto {
            input: inputs.iter().map(|name| (*name).to_owned()).collect(),
            output: outputs.clone(),
            op_type: operator.into(),
            attribute: attributes,
        });
        outputs
    }

    /// Adds a node with one output and no attributes.
    pub fn apply(&mut self, operator: &str, inputs: &[&str]) -> String {
        self.add_node(operator, inputs, Vec::new(), 1).remove(0)
    }

    /// Adds a node with one output and one attribute.
    fn apply_with(&mut self, operator: &str, inputs: &[&str], attribute: AttributeProto) -> String {
        self.add_node(operator, inputs, vec![attribute], 1)
            .remove(0)
    }

    pub fn cast(&mut self, value: &str, to: DataType) -> String {
        self.apply_with("Cast", &[value], create_int_attribute("to", to as usize))
    }

    /// Slices the columns `range` from a matrix.
    pub fn slice_columns(&mut self, value: &str, range: Range<usize>) -> String {
        let starts = self.add_vector(&[range.start as i64]);
        let ends = self.add_vector(&[range.end as i64]);
        let axes = self.add_vector(&[1i64]);
        self.apply("Slice", &[value, &starts, &ends, &axes])
    }

    /// Concatenates matrices along their columns.
    pub fn concat_columns(&mut self, parts: &[String]) -> String {
        let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
        self.apply_with("Concat", &parts, create_int_attribute("axis", 1))
    }

    /// Inserts an axis of length one.
    pub fn unsqueeze(&mut self, value: &str, axis: i64) -> String {
        let axes = self.add_vector(&[axis]);
        self.apply("Unsqueeze", &[value, &axes])
    }

    /// Removes an axis of length one.
    pub fn squeeze(&mut self, value: &str, axis: i64) -> String {
        let axes = self.add_vector(&[axis]);
        self.apply("Squeeze", &[value, &axes])
    }

    /// Sums over `axis` and removes it.
    pub fn sum(&mut self, value: &str, axis: i64) -> String {
        let axes = self.add_vector(&[axis]);
        self.apply_with(
            "ReduceSum",
            &[value, &axes],
            create_int_attribute("keepdims", 0),
        )
    }
}
