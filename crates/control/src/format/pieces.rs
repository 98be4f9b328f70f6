//! Cuts a catalog into pieces, so that no message, log entry or object has to contain all of it.

use std::io;

use forkyard_catalog::Row;

use super::{decode, encode};

/// A piece ends with the row that takes it past this size.
const PIECE_BYTES: u64 = 2 << 20;

/// Zstandard's fastest ordinary level.
const COMPRESSION: i32 = 1;

pub fn pieces(rows: impl IntoIterator<Item = Row>) -> impl Iterator<Item = Vec<Row>> {
    let mut rows = rows.into_iter();
    std::iter::from_fn(move || {
        let mut piece = Vec::new();
        let mut bytes = 0;
        while bytes < PIECE_BYTES
            && let Some(row) = rows.next()
        {
            bytes += row.bytes();
            piece.push(row);
        }
        (!piece.is_empty()).then_some(piece)
    })
}

/// Encodes a piece as one Zstandard frame, with a checksum.
pub fn compress(piece: &[Row]) -> io::Result<Vec<u8>> {
    let mut compressor = zstd::bulk::Compressor::new(COMPRESSION)?;
    compressor.include_checksum(true)?;
    compressor.compress(&encode(&piece)?)
}

pub fn decompress(frame: &[u8]) -> io::Result<Vec<Row>> {
    decode("Raft's snapshot", &zstd::decode_all(frame)?)
}
