//! How prompts and stop texts are read.

use super::{create_list_sandbox, generate_text, generate_texts};
use crate::common::{Sandbox, generate_prose};

#[test]
fn long_prompt_continues_as_its_own_generation_did() {
    let sandbox = Sandbox::new();
    let greedy = "--temperature 0 --precision f32 --allow-loops";
    let expected = generate_text(&sandbox, &format!("--prompt KING --length 1200 {greedy}"));
    let command = format!("generate --prompt-file - --length 54 {greedy}");
    let output = sandbox.pipe(&command, &expected[..1150]);
    assert_eq!(output.assert_success().stdout, expected);
}

#[test]
fn unknown_characters_are_printed_as_typed_and_read_as_substitutes() {
    let sandbox = Sandbox::new();
    let continue_prompt = |prompt: &str| {
        let command = format!("generate --length 40 --temperature 0 --prompt {prompt}");
        let output = sandbox.run(&command).assert_success();
        let notice_count = output.stderr.matches("outside the vocabulary").count();
        assert_eq!(notice_count, usize::from(!prompt.is_ascii()));
        output.stdout.strip_prefix(prompt).unwrap().to_owned()
    };
    assert_eq!(
        continue_prompt("Well—señor’s🙂"),
        continue_prompt("Well--senor's")
    );

    let sandbox = create_list_sandbox();
    let expected = generate_text(&sandbox, "-t 0 -p ka").replacen("ka", "KÁ", 1);
    assert_eq!(generate_text(&sandbox, "-t 0 -p KÁ"), expected);
}

#[test]
fn arguments_take_escapes_and_files_are_literal_for_every_model() {
    let sandbox = Sandbox::new();
    sandbox.write("backslash.txt", generate_prose(400) + "C:\\new\n");
    sandbox.train("backslash.txt --steps 100 -o backslash");
    sandbox.write("prompt.txt", r"a\nb\\c");
    for model in ["builtin", "backslash"] {
        let generate = |arguments| generate_text(&sandbox, &format!("-m {model} {arguments}"));
        assert_eq!(generate(r"-n 0 -p a\nb\tc\\nd\e"), "a\nb\tc\\nd\\e");
        assert_eq!(generate("-n 0 --prompt-file prompt.txt"), r"a\nb\\c");
        let line = generate(r"-p T --stop \n --seed 1");
        assert_eq!(line.find('\n'), Some(line.len() - 1), "{line}");
    }
}

#[test]
fn stop_text_that_cannot_be_generated_is_an_error() {
    let sandbox = create_list_sandbox();
    for (arguments, cause) in [
        (
            "-m builtin --stop . --stop né",
            r#"--stop "né" cannot be generated: 'é' is not in"#,
        ),
        ("--stop A", "'A' is not in the model's vocabulary"),
        (r"--stop a\nk", r"'\n' ends an item"),
    ] {
        let output = sandbox.run(&format!("generate {arguments}"));
        output.assert_failure(2, cause);
    }
    let expected = generate_texts(&sandbox, "--count 5 --seed 1");
    assert_eq!(
        generate_texts(&sandbox, r"--count 5 --seed 1 --stop \n"),
        expected
    );
}

#[test]
fn normalisation_does_not_depend_on_block_boundaries() {
    // The length is odd, so the boundaries of many blocks fall on each of its bytes.
    let raw = "e\u{301}\r\n\u{1112}\u{1161}\u{11ab}\r語x";
    let text = charrnn::Text::Memory(raw.repeat(300_000)).read(None);
    assert!(text.unwrap() == "é\n한\n語x".repeat(300_000));
}
