//! Error messages that carry option names as data, so that each front end can spell them its way.

use std::fmt;

/// The name of a field of an options struct, such as `seq_len`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OptionName(pub &'static str);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Segment {
    Text(String),
    Option(OptionName),
}

/// Text interleaved with [`OptionName`]s. `Display` spells each option as its field name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message(Vec<Segment>);

/// Concatenates strings, [`OptionName`]s and messages into a [`Message`].
macro_rules! message {
    ($($segment:expr),+ $(,)?) => {
        $crate::message::Message::default()$(.append($segment))+
    };
}
pub(crate) use message;

impl Message {
    pub(crate) fn append(mut self, suffix: impl Into<Self>) -> Self {
        self.0.extend(suffix.into().0);
        self
    }

    /// Returns the options that the message names, in order.
    pub fn list_options(&self) -> impl Iterator<Item = OptionName> {
        self.0.iter().filter_map(|segment| match segment {
            Segment::Option(option) => Some(*option),
            Segment::Text(_) => None,
        })
    }

    /// Returns the text, with each option spelled by `format_option`.
    pub fn format_with(&self, format_option: impl Fn(OptionName) -> String) -> String {
        let format_segment = |segment: &Segment| match segment {
            Segment::Text(text) => text.clone(),
            Segment::Option(option) => format_option(*option),
        };
        self.0.iter().map(format_segment).collect()
    }
}

impl fmt::Display for Message {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.format_with(|option| format!("`{}`", option.0)))
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        Self(vec![Segment::Text(text)])
    }
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<OptionName> for Message {
    fn from(option: OptionName) -> Self {
        Self(vec![Segment::Option(option)])
    }
}
