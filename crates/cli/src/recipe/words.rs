//! A Dockerfile's words. Their variables are left for the build, which knows the image's too, so a
//! dollar that is meant as one comes out as `\$`.

use anyhow::{Result, ensure};

/// Returns the words with their quotes and escapes taken out. Without `split`, all of the text is
/// one word.
pub fn words(text: &str, escape: char, split: bool) -> Result<Vec<String>> {
    let mut all = Vec::new();
    let mut word = None::<String>;
    let mut quote = None;
    let mut chars = text.trim().chars().peekable();
    while let Some(c) = chars.next() {
        if split && quote.is_none() && c.is_whitespace() {
            all.extend(word.take());
            continue;
        }
        let word = word.get_or_insert_default();
        let escapes = |next: &char| {
            c == escape
                && (quote.is_none() || (quote == Some('"') && ['"', '$', escape].contains(next)))
        };
        match (chars.next_if(escapes), quote) {
            (Some(escaped), _) => *word += &literal(&escaped.to_string()),
            (None, None) if c == '"' || c == '\'' => quote = Some(c),
            (None, Some(open)) if c == open => quote = None,
            (None, Some('\'')) => *word += &literal(&c.to_string()),
            (None, _) => word.push(c),
        }
    }
    ensure!(quote.is_none(), "a quote is not closed");
    Ok(all.into_iter().chain(word).collect())
}

pub fn literal(text: &str) -> String {
    text.replace('$', r"\$")
}

/// Joins a line that is continued over several, and drops the comments and blank lines between
/// them.
pub fn joined(text: &str, escape: char) -> String {
    let is_kept = |(at, line): &(usize, &str)| {
        *at == 0 || !(line.trim().is_empty() || line.trim_start().starts_with('#'))
    };
    text.lines()
        .enumerate()
        .filter(is_kept)
        .map(|(_, line)| line.trim_end().strip_suffix(escape).unwrap_or(line))
        .collect()
}
