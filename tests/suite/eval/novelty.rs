//! Comparisons of samples with reference texts.

use charrnn::{Novelty, Text};

use crate::common::{Sandbox, generate_names};

#[test]
fn shared_passages_ignore_case() {
    // The shorter side is indexed, so the two lengths cover both directions.
    for padding in ["", "0123456789012345678901234567890123456789"] {
        let novelty = Novelty::new(&[Text::Memory(format!("THE CAFÉ{padding}"))], None).unwrap();
        assert_eq!(
            novelty.longest_shared(&["in the Café, again"]).unwrap(),
            ["the Café"]
        );
    }
}

#[test]
fn novel_items_ignore_case() {
    let sandbox = Sandbox::new();
    let names = generate_names(300);
    sandbox.write("names.txt", &names);
    sandbox.write("upper.txt", names.to_uppercase());
    sandbox.train("names.txt --lines --steps 200");
    let count_copies = |options: &str| {
        let items = sandbox
            .run(&format!(
                "generate --count 50 --seed 1 --json -p Ka{options}"
            ))
            .parse_texts();
        let is_copy = |item: &&String| names.lines().any(|name| name.eq_ignore_ascii_case(item));
        items.iter().filter(is_copy).count()
    };
    assert!(count_copies("") > 0);
    assert_eq!(count_copies(" --novel names.txt"), 0);
    assert_eq!(count_copies(" --novel upper.txt"), 0);
}
