//! Runs the Python scripts that use charrnn through third-party clients. `CHARRNN_TEST_CLIENTS`
//! names a directory into which pip has installed `onnxruntime`, `openai` and `playwright`.

use std::path::Path;
use std::process::Command;

use crate::common::{CommandOutput, Sandbox, generate_names, skip};

/// The arguments that train on [`generate_labelled_table`], written to `table.csv`.
pub const LABELLED_TRAIN_ARGUMENTS: &str = "table.csv --column name --label voice";

/// Returns names in lower case labelled `soft`, and half as many in upper case labelled `loud`.
pub fn generate_labelled_table() -> String {
    let mut table = String::from("name,voice\n");
    for (index, name) in generate_names(600).lines().enumerate() {
        table += &match index % 3 {
            0 => format!("{},loud\n", name.to_uppercase()),
            _ => format!("{name},soft\n"),
        };
    }
    table
}

pub struct Clients {
    package_directory: String,
}

impl Clients {
    pub fn find() -> Option<Self> {
        let Ok(package_directory) = std::env::var("CHARRNN_TEST_CLIENTS") else {
            skip("clients", "CHARRNN_TEST_CLIENTS is not set");
            return None;
        };
        Some(Self { package_directory })
    }

    /// `script` is relative to the repository.
    pub fn run(&self, sandbox: &Sandbox, script: &str, arguments: &[&str]) -> CommandOutput {
        let mut command = Command::new("python3");
        command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(script));
        command.args(arguments);
        command.current_dir(sandbox.path(""));
        command.env("PYTHONPATH", &self.package_directory);
        command.env("PYTHONUTF8", "1");
        command.output().unwrap().into()
    }
}
