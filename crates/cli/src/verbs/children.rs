//! The file that `fork --children` reads: a JSON object for each child.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use forkyard_api_types::ChildRequest;
use forkyard_model::limits::MAX_FORK_WIDTH;
use serde_json::Value;

use crate::client::sandboxes::Pairs;

/// The file may be as large as the gateway allows a request to be.
const MAX_FILE_BYTES: u64 = 2 << 20;
const FORM: &str = r#"write an object a line, such as {"envVars": {"SEED": "1"}}"#;

pub fn read(path: &Path) -> Result<Vec<ChildRequest>> {
    let is_stdin = path == "-";
    let read = || {
        let file: Box<dyn Read> =
            if is_stdin { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        parse(&bytes)
    };
    let name = if is_stdin { Path::new("standard input") } else { path };
    read().with_context(|| format!("cannot read the children from {}", name.display()))
}

fn parse(bytes: &[u8]) -> Result<Vec<ChildRequest>> {
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "it is over {} MiB; split it between forks",
        MAX_FILE_BYTES >> 20
    );
    // A byte order mark overrides the encoding.
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!malformed, "it is not UTF-8; save it as that");
    let mut values = serde_json::Deserializer::from_str(&text).into_iter();
    let mut children = Vec::new();
    while let Some(value) = values.next() {
        let value = value.map_err(|error| anyhow::anyhow!("{error}; {FORM}"))?;
        let line = || format!("line {}", text[..values.byte_offset()].lines().count());
        match value {
            Value::Array(items) => {
                for (index, item) in items.into_iter().enumerate() {
                    children.push(child(item).with_context(|| format!("index {index}"))?);
                }
            }
            value => children.push(child(value).with_context(line)?),
        }
        ensure!(
            children.len() <= MAX_FORK_WIDTH,
            "a fork has at most {MAX_FORK_WIDTH} children; split them between forks"
        );
    }
    ensure!(!children.is_empty(), "there are none; {FORM}");
    Ok(children)
}

fn child(value: Value) -> Result<ChildRequest> {
    let Value::Object(fields) = value else { bail!("that is not an object; {FORM}") };
    let mut child = ChildRequest::default();
    for (name, value) in fields {
        match name.as_str() {
            "envVars" | "env" => {
                child.env_vars.get_or_insert_default().0.extend(pairs(&name, value)?)
            }
            "metadata" => child.metadata = Some(pairs(&name, value)?),
            _ => bail!("{name:?} is not a field of a child: use \"envVars\" and \"metadata\""),
        }
    }
    Ok(child)
}

fn pairs(field: &str, value: Value) -> Result<Pairs> {
    let text = |(key, value): (String, Value)| match value {
        Value::String(text) => Ok((key, text)),
        // A fraction would not keep its spelling: 3.10 would become 3.1.
        _ if value.is_boolean() || value.is_i64() => Ok((key, value.to_string())),
        _ => bail!("the value of {key:?} is not text; put it in quotes"),
    };
    match value {
        Value::Object(pairs) => pairs.into_iter().map(text).collect(),
        Value::Null => Ok(Pairs::new()),
        _ => bail!("{field:?} is not an object; {FORM}"),
    }
}

#[cfg(test)]
mod tests {
    use forkyard_api_types::Hidden;

    use super::*;

    #[test]
    fn a_file_is_read_however_it_was_saved() {
        let first = ChildRequest {
            env_vars: Some(Hidden([("A".into(), "é".into())].into())),
            metadata: None,
        };
        let second =
            ChildRequest { metadata: Some([("n".into(), "2".into())].into()), env_vars: None };
        let text =
            "\u{feff}{\"envVars\": {\"A\": \"é\"}}\r\n\r\n  {\"metadata\": {\"n\": 2}}\r\n\n";
        let array = r#"[{"env": {"A": "é"}}, {"metadata": {"n": "2"}}]"#;
        let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16, array.as_bytes()] {
            assert_eq!(parse(bytes).unwrap(), [first.clone(), second.clone()]);
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let too_many = "{}\n".repeat(MAX_FORK_WIDTH + 1);
        for (bytes, complaint) in [
            (&b"{}\n\n{\"envs\": {}}"[..], "line 3: \"envs\" is not a field"),
            (b"{}\n{\"env\": {\"V\": 3.10}}", "line 2: the value of \"V\" is not text"),
            (b"[{}, 7]", "index 1: that is not an object"),
            (b"{}\n{'env': {}}", "at line 2 column 2"),
            (b"{\"env\": {\"A\": \"\xe9\"}}", "not UTF-8"),
            (b"\r\n", "there are none"),
            (too_many.as_bytes(), "at most 1000"),
        ] {
            let error = format!("{:#}", parse(bytes).unwrap_err());
            assert!(error.contains(complaint), "{error}");
        }
    }
}
