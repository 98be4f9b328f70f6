//! Server-sent events.

use std::convert::Infallible;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt};
use serde_json::{Value, json};

use super::Answer;

/// Each item is an event's name and data. A failure is an `error` event, and should come last.
pub fn respond(
    events: impl Stream<Item = Answer<(&'static str, Value)>> + Send + 'static,
) -> Response {
    let events = events.map(|event| {
        let (name, data) =
            event.unwrap_or_else(|error| ("error", json!({"error": error.message()})));
        Ok::<_, Infallible>(Event::default().event(name).data(ascii(&data)))
    });
    Sse::new(events).keep_alive(KeepAlive::new()).into_response()
}

/// The Python SDK reads the stream as Latin-1, and splits it at Unicode's line ends too.
fn ascii(data: &Value) -> String {
    let mut text = String::new();
    for unit in data.to_string().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() => text.push(byte.into()),
            _ => text.push_str(&format!("\\u{unit:04x}")),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_travels_as_one_line_of_ascii() {
        let data = json!({"chunk": "é\u{85}\u{2028}🐼\r\n\\"});
        let line = ascii(&data);
        assert!(line.bytes().all(|byte| byte.is_ascii_graphic()));
        assert_eq!(serde_json::from_str::<Value>(&line).unwrap(), data);
    }
}
