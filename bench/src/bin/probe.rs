//! Runs in a guest, and keeps memory whose every byte the host can predict and check.
//!
//! | Command | Effect |
//! |---|---|
//! | `probe serve` | Owns the memory, and serves the other two commands. It prints a line once it is listening |
//! | `probe fill MIB SEED` | Writes that much afresh, with the random bytes that the seed gives |
//! | `probe check MIB SEED` | Reads it all, and prints how many words differ from those |
//!
//! The probe has a generator of its own, because the kernel's would take most of a benchmark's time
//! under emulation.

use std::io::{self, BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

const WORDS_A_MIB: usize = 1 << 17;

fn main() -> io::Result<()> {
    let address = SocketAddr::from_abstract_name("forkyard-probe")?;
    let request = std::env::args().skip(1).collect::<Vec<_>>().join(" ");
    if request != "serve" {
        let mut server = UnixStream::connect_addr(&address)?;
        writeln!(server, "{request}")?;
        return io::copy(&mut server, &mut io::stdout()).map(drop);
    }
    let listener = UnixListener::bind_addr(&address)?;
    let mut memory = Vec::new();
    println!("serving");
    loop {
        let mut client = listener.accept()?.0;
        let mut request = String::new();
        BufReader::new(&client).read_line(&mut request)?;
        writeln!(client, "{}", handle(&mut memory, &request).unwrap_or("no such request".into()))?;
    }
}

fn handle(memory: &mut Vec<u64>, request: &str) -> Option<String> {
    let [verb, mib, seed] = request.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let words = mib.parse::<usize>().ok()? * WORDS_A_MIB;
    let seed: u64 = seed.parse().ok()?;
    let expected = random_words(seed).take(words);
    match verb {
        "fill" => {
            memory.clear();
            memory.extend(expected);
            Some("filled".into())
        }
        "check" => {
            let right =
                memory.iter().zip(expected).filter(|(actual, word)| *actual == word).count();
            Some(format!("{} wrong", words - right))
        }
        _ => None,
    }
}

/// Generates words that do not compress. Each depends on the last, which keeps the compiler from
/// using vector instructions, since those are slow under emulation.
fn random_words(mut state: u64) -> impl Iterator<Item = u64> {
    std::iter::repeat_with(move || {
        state = state.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
        state ^ state >> 32
    })
}

#[test]
fn a_check_counts_each_word_that_is_changed_missing_or_of_another_seed() {
    let mut memory = Vec::new();
    handle(&mut memory, "fill 1 7\n");
    assert_eq!(handle(&mut memory, "check 1 7").unwrap(), "0 wrong");
    assert_eq!(handle(&mut memory, "check 1 8").unwrap(), format!("{WORDS_A_MIB} wrong"));
    memory[5] ^= 1;
    memory.pop();
    assert_eq!(handle(&mut memory, "check 1 7").unwrap(), "2 wrong");
}
