//! Variables in a build's text, as a Dockerfile has them.

/// The limit on the size of one text, with its variables replaced.
const MAX_BYTES: usize = 128 << 10;
const MAX_DEPTH: usize = 16;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("a `${{` has no `}}`")]
    Unclosed,
    #[error("`${{{0}}}` is not supported; use $A, ${{A}}, ${{A:-word}} or ${{A:+word}}")]
    Unsupported(String),
    #[error("its variables nest over {MAX_DEPTH} deep, or come to over {MAX_BYTES} bytes")]
    TooLarge,
}

/// Replaces `$A`, `${A}`, `${A-word}` and `${A+word}`, the last two with or without a colon. A
/// variable that is not set is empty, and `\$` is a dollar.
pub fn expand(text: &str, value: &impl Fn(&str) -> Option<String>) -> Result<String, Error> {
    expand_at(text, value, 0)
}

fn expand_at(
    mut text: &str,
    value: &impl Fn(&str) -> Option<String>,
    depth: usize,
) -> Result<String, Error> {
    let mut done = String::new();
    while let Some((before, after)) = text.split_once('$') {
        let (name, rest) = split_name(after);
        let escaped = before.strip_suffix('\\');
        done += escaped.unwrap_or(before);
        (done, text) = match after.strip_prefix('{').filter(|_| escaped.is_none()) {
            Some(braced) => {
                let (inside, rest) = split_at_close(braced)?;
                (done + &substitute(inside, value, depth)?, rest)
            }
            None if escaped.is_some() || name.is_empty() => (done + "$", after),
            None => (done + &value(name).unwrap_or_default(), rest),
        };
        if done.len() > MAX_BYTES {
            return Err(Error::TooLarge);
        }
    }
    Ok(done + text)
}

fn substitute(
    inside: &str,
    value: &impl Fn(&str) -> Option<String>,
    depth: usize,
) -> Result<String, Error> {
    let (name, modifier) = split_name(inside);
    let with_colon = modifier.strip_prefix(':');
    let set = value(name).filter(|it| with_colon.is_none() || !it.is_empty());
    match (with_colon.unwrap_or(modifier).split_at_checked(1), set) {
        _ if name.is_empty() => Err(Error::Unsupported(inside.to_owned())),
        _ if depth > MAX_DEPTH => Err(Error::TooLarge),
        (None, set) if modifier.is_empty() => Ok(set.unwrap_or_default()),
        (Some(("-", word)), None) | (Some(("+", word)), Some(_)) => {
            expand_at(word, value, depth + 1)
        }
        (Some(("-" | "+", _)), set) => Ok(set.unwrap_or_default()),
        _ => Err(Error::Unsupported(inside.to_owned())),
    }
}

fn split_name(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len()))
}

fn split_at_close(text: &str) -> Result<(&str, &str), Error> {
    let mut open = 1;
    let close = text.find(|c| {
        open += i32::from(c == '{') - i32::from(c == '}');
        open == 0
    });
    close.map(|at| (&text[..at], &text[at + 1..])).ok_or(Error::Unclosed)
}

#[test]
fn variables_are_replaced_as_in_a_dockerfile() {
    let value = |name: &str| {
        [("A", "1"), ("E", "")].iter().find(|it| it.0 == name).map(|it| it.1.to_owned())
    };
    for (text, expected) in [
        ("/x:$A/${A}b$Ab", "/x:1/1b"),
        (r"\$A costs $ 5$", "$A costs $ 5$"),
        ("${E:-d} ${E-d} ${N-d} ${A:-d}", "d  d 1"),
        ("x${A:+:${A}}${E:+no}${N+no}${E+yes}", "x:1yes"),
    ] {
        assert_eq!(expand(text, &value).unwrap(), expected);
    }
    assert_eq!(expand("${A", &value), Err(Error::Unclosed));
    assert_eq!(expand("${A%x}", &value), Err(Error::Unsupported("A%x".into())));
    assert_eq!(expand(&("${N-".repeat(999) + &"}".repeat(999)), &value), Err(Error::TooLarge));
}
