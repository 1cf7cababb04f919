//! Runs `tests/clients/use_page.py`, which tests the playground in a browser.

use super::harness::create_prose_sandbox;
use crate::clients::{Clients, LABELLED_TRAIN_ARGUMENTS, generate_labelled_table};
use crate::common::{Random, skip};

/// Returns items of two lines of seven wide characters, separated by blank lines.
fn generate_verses() -> String {
    let mut random = Random(6);
    let mut generate_line = || String::from_iter((0..7).map(|_| random.choose_word("山 水 風 月")));
    String::from_iter((0..200).map(|_| format!("{}\n{}\n\n", generate_line(), generate_line())))
}

fn test_playground(browser_name: &str) {
    let Some(clients) = Clients::find() else {
        return;
    };
    let variable = format!("CHARRNN_TEST_{}", browser_name.to_uppercase());
    let Ok(browser_path) = std::env::var(&variable) else {
        return skip(browser_name, format!("{variable} is not set"));
    };
    let sandbox = create_prose_sandbox();
    sandbox.write("table.csv", generate_labelled_table());
    sandbox.train(&format!("{LABELLED_TRAIN_ARGUMENTS} --steps 300 -o list"));
    sandbox.write("verses.txt", generate_verses());
    sandbox.train(r"verses.txt --separator \n\n --steps 100 -o verses");
    let arguments = [browser_name, &browser_path, env!("CARGO_BIN_EXE_charrnn")];
    (clients.run(&sandbox, "tests/clients/use_page.py", &arguments)).assert_success();
}

#[test]
fn playground_works_in_chromium() {
    test_playground("chromium");
}

#[test]
fn playground_works_in_firefox() {
    test_playground("firefox");
}
