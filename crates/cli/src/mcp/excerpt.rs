//! Cuts an output or a file down to what a model's context can take.

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;

use super::arguments::Encoding;
use super::results::Contents;
use crate::client::command::Sink;
use crate::client::guest::Download;

/// Of each stream, this much is kept from the start, and as much again from the end.
const END_BYTES: usize = 8 << 10;
const PAGE_BYTES: usize = 32 << 10;

#[derive(Default)]
pub struct Excerpts {
    pub stdout: Excerpt,
    pub stderr: Excerpt,
}

#[derive(Default)]
pub struct Excerpt {
    /// The start of the output, followed by what has come since the part that was left out.
    kept: Vec<u8>,
    pub omitted_bytes: u64,
}

impl Sink for Excerpts {
    async fn take(&mut self, bytes: Bytes, is_stderr: bool) -> Result<()> {
        if is_stderr { &mut self.stderr } else { &mut self.stdout }.push(&bytes);
        Ok(())
    }
}

impl Excerpt {
    fn push(&mut self, bytes: &[u8]) {
        self.kept.extend_from_slice(bytes);
        if let Some(excess @ 1..) = self.kept.len().checked_sub(2 * END_BYTES) {
            self.kept.drain(END_BYTES..END_BYTES + excess);
            self.omitted_bytes += excess as u64;
        }
    }

    pub fn text(&self) -> String {
        let text = String::from_utf8_lossy;
        match self.omitted_bytes {
            0 => text(&self.kept).into(),
            omitted => {
                let (start, end) = self.kept.split_at(END_BYTES);
                format!("{}\n[{omitted} bytes omitted]\n{}", text(start), text(end))
            }
        }
    }
}

/// One page of a file that is being read from `offset`.
pub async fn page(mut file: Download<'_>, offset: u64) -> Result<Contents> {
    let mut bytes = Vec::new();
    while bytes.len() <= PAGE_BYTES
        && let Some(chunk) = file.chunk().await?
    {
        bytes.extend_from_slice(&chunk);
    }
    Ok(encode(&bytes, offset))
}

fn encode(bytes: &[u8], offset: u64) -> Contents {
    let mut page = &bytes[..bytes.len().min(PAGE_BYTES)];
    // A character that the page's end would split goes to the next page.
    if let Err(error) = str::from_utf8(page)
        && error.error_len().is_none()
        && page.len() < bytes.len()
    {
        page = &page[..error.valid_up_to()];
    }
    let (content, encoding) = match str::from_utf8(page) {
        Ok(text) if !text.contains('\0') => (text.to_owned(), Encoding::Text),
        _ => (STANDARD.encode(page), Encoding::Base64),
    };
    let next_offset = (page.len() < bytes.len()).then(|| offset + page.len() as u64);
    Contents { content, encoding, next_offset }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_output_keeps_both_its_ends() {
        let mut excerpt = Excerpt::default();
        excerpt.push(&[b'a'; END_BYTES + 1]);
        assert_eq!(excerpt.text(), "a".repeat(END_BYTES + 1));
        excerpt.push(&[b'b'; 99_999]);
        excerpt.push(&[b'c'; END_BYTES]);
        let [start, end] = ["a", "c"].map(|letter| letter.repeat(END_BYTES));
        assert_eq!(excerpt.text(), format!("{start}\n[100000 bytes omitted]\n{end}"));
    }

    #[test]
    fn a_page_splits_no_character_and_loses_no_byte() {
        let text = "a".repeat(PAGE_BYTES - 1) + "é";
        let page = encode(text.as_bytes(), 1);
        assert_eq!(
            (page.content.len(), page.next_offset),
            (PAGE_BYTES - 1, Some(PAGE_BYTES as u64))
        );
        let page = encode(b"a\xc3", 0);
        assert_eq!((&*page.content, page.next_offset), ("YcM=", None));
    }
}
