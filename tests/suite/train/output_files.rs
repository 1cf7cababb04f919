//! Training touches only its own files, and its own files never become its text.

use super::helpers::*;
use crate::common::{Sandbox, TINY, generate_prose};

#[test]
fn output_paths_are_validated_before_training() {
    let sandbox = Sandbox::new();
    sandbox.write("books/one.txt", generate_prose(10));
    sandbox.write("my.resume", "Twenty years of experience");
    sandbox
        .run("train --resume")
        .assert_failure(1, "no run to resume");
    sandbox.train("prose.txt --steps 5");
    for (arguments, code, cause) in [
        ("prose.txt", 1, "--force"),
        ("prose.txt -o ./prose.txt --force", 1, "among the texts"),
        ("books -o books/one.txt --force", 1, "among the texts"),
        ("prose.txt -o my --force", 1, "not a resume file"),
        ("prose.txt -o prose.txt/model", 1, "cannot write there"),
        ("prose.txt -o builtin", 2, "./builtin"),
    ] {
        sandbox
            .run(&format!("train {arguments}"))
            .assert_failure(code, cause);
    }
    sandbox
        .run("train prose.txt --dry-run --backend cpu")
        .assert_success();
}

#[test]
fn files_with_names_like_the_models_are_left_alone() {
    let sandbox = Sandbox::new();
    let names = ["poetry.lock", "poetry.partial", "poetry.resume.partial"];
    for name in names {
        sandbox.write(name, name);
    }
    sandbox
        .run("train missing.txt -o poetry")
        .assert_failure(1, "missing.txt");
    sandbox.train("prose.txt --steps 5 -o poetry");
    for name in names {
        assert_eq!(sandbox.read(name), name.as_bytes());
    }
    assert!(!sandbox.path(".poetry.charrnn-lock").exists());
}

#[test]
fn output_directory_is_created_and_gets_the_default_file_name() {
    let sandbox = Sandbox::new();
    sandbox
        .run("train missing.txt -o new/deep/m")
        .assert_failure(1, "missing.txt");
    assert!(!sandbox.path("new").exists());
    sandbox.train("prose.txt --steps 5 -o new/deep/m");
    assert!(sandbox.path("new/deep/m").is_file());

    sandbox.train("prose.txt --steps 5 -o out/ --log out/log");
    assert!(sandbox.path("out").join(MODEL).is_file());
    assert_eq!(sandbox.train("--resume --steps 5 -o out")["steps"], 10);
}

#[test]
fn one_file_under_two_names_is_not_two_outputs() {
    let sandbox = Sandbox::new();
    sandbox.write("directory/file", "");
    for outputs in [
        "--log x --plot ./x",
        "--log directory/../x --plot x",
        "--log directory/file --plot ./directory/file",
        "-o x --log directory/../x.resume",
        "-o directory --plot directory/model.safetensors",
    ] {
        let outcome = sandbox.run(&format!("train prose.txt --steps 5 {outputs} {TINY}"));
        outcome.assert_failure(2, "a file of their own");
    }
    assert!(!sandbox.path("x").exists() && !sandbox.path("x.resume").exists());
}

#[test]
fn report_replaces_only_an_earlier_one() {
    let sandbox = Sandbox::new();
    for _ in 0..2 {
        sandbox.train("prose.txt --steps 5 --force --log log --plot plot.svg");
    }
    sandbox.write("drawing.svg", "<svg></svg>");
    sandbox.write("recipe.json", r#"{"step":1,"do":"stir"}"#);
    for report in ["--plot drawing.svg", "--log recipe.json"] {
        let outcome = sandbox.run(&format!("train prose.txt --force {report} {TINY}"));
        outcome.assert_failure(1, "not an earlier log or plot");
    }
}

#[test]
fn outputs_never_become_part_of_the_text() {
    let sandbox = Sandbox::new();
    sandbox.write("log", "");
    let chars = sandbox.train(". --steps 5 --log log --plot plot.svg")["train_chars"].clone();
    assert_eq!(sandbox.train("--resume --steps 5")["steps"], 10);
    assert_eq!(sandbox.train(". -o other --steps 5")["train_chars"], chars);
    // As a kill before its first line leaves it.
    sandbox.write("log", "");
    assert_eq!(
        sandbox.train("--resume --steps 5 --log second")["steps"],
        15
    );
}

#[cfg(unix)]
#[test]
fn output_is_written_through_a_symbolic_link_and_keeps_its_mode() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let sandbox = Sandbox::new();
    sandbox.write("store/keep", "");
    std::fs::create_dir(sandbox.path("links")).unwrap();
    symlink("../store/target", sandbox.path("links/model")).unwrap();
    let target = sandbox.path("store/target");
    sandbox.train("prose.txt --steps 5 -o links/model");
    let first_model = sandbox.read("store/target");

    std::fs::set_permissions(&target, PermissionsExt::from_mode(0o640)).unwrap();
    sandbox.train("prose.txt --steps 10 -o links/model --force");
    assert!(
        sandbox.path("links/model").is_symlink() && sandbox.read("store/target") != first_model
    );
    assert_eq!(
        target.metadata().unwrap().permissions().mode() & 0o777,
        0o640
    );

    symlink("loop", sandbox.path("loop")).unwrap();
    sandbox
        .run("train prose.txt -o loop")
        .assert_failure(1, "symbolic links");
}

#[test]
fn redirected_output_in_the_input_directory_does_not_block_resuming() {
    let sandbox = Sandbox::new();
    let output_file = std::fs::File::create(sandbox.path("train.out")).unwrap();
    let mut command = sandbox.command(&format!("train . --steps 5 {TINY}"));
    command
        .stderr(output_file.try_clone().unwrap())
        .stdout(output_file);
    assert!(command.status().unwrap().success() && !sandbox.read("train.out").is_empty());
    assert_eq!(sandbox.train("--resume --steps 5")["steps"], 10);
}
