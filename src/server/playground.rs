//! The playground's embedded files, and the description of the model that it shows.

use charrnn::Model;
use serde_json::{Value, json};

use super::limits::MAX_SCORED_CHARS;

pub struct StaticFile {
    pub path: &'static str,
    pub media_type: &'static str,
    pub contents: &'static str,
}

macro_rules! embed_script {
    ($name:literal) => {
        StaticFile {
            path: concat!("/", $name),
            media_type: "text/javascript; charset=utf-8",
            contents: include_str!(concat!("page/", $name)),
        }
    };
}

pub const FILES: &[StaticFile] = &[
    StaticFile {
        path: "/",
        media_type: "text/html; charset=utf-8",
        contents: include_str!("page/index.html"),
    },
    StaticFile {
        path: "/style.css",
        media_type: "text/css; charset=utf-8",
        contents: include_str!("page/style.css"),
    },
    StaticFile {
        path: "/icon.svg",
        media_type: "image/svg+xml",
        contents: include_str!("page/icon.svg"),
    },
    embed_script!("api.js"),
    embed_script!("curve.js"),
    embed_script!("dom.js"),
    embed_script!("editor.js"),
    embed_script!("errors.js"),
    embed_script!("generation.js"),
    embed_script!("highlighter.js"),
    embed_script!("items.js"),
    embed_script!("main.js"),
    embed_script!("settings.js"),
    embed_script!("storage.js"),
    embed_script!("suggestions.js"),
];

pub fn describe_model(model: &Model) -> Value {
    let labels = model.labels().into_iter().map(|label| label.name);
    json!({
        "name": model.shape().to_string(),
        "shape": model.shape(),
        "parameters": model.parameters(),
        "mode": model.mode(),
        "item_end": model.item_end(),
        "item_separator": model.item_separator(),
        "labels": Vec::from_iter(labels),
        "temperature": model.get_default_temperature(),
        "training": model.get_training_metadata(),
        "max_scored_chars": MAX_SCORED_CHARS,
    })
}
