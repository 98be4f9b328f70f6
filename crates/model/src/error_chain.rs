//! Prints an error and its causes on one line.

use std::error::Error;

pub fn error_chain(error: &(dyn Error + 'static)) -> String {
    error_chain_with(error, |cause| cause.to_string())
}

/// Like [`error_chain`], but `describe` gives the text of each error in the chain.
pub fn error_chain_with(
    error: &(dyn Error + 'static),
    describe: impl Fn(&(dyn Error + 'static)) -> String,
) -> String {
    let mut line = String::new();
    for cause in std::iter::successors(Some(error), |&error| error.source()) {
        let text = describe(cause);
        // Some libraries print their cause and also return it.
        if !line.contains(&text) {
            line += if line.is_empty() { "" } else { ": " };
            line += &text;
        }
    }
    line
}
