//! What `cargo xtask fuzz` runs. Each target panics if its parser does, or accepts what it must
//! not.
//!
//! Each target works out the checksums for its input, since a fuzzer would never guess one.
//! `inputs/` has the seeds, and every input that has found a fault; the tests run them all.

mod agent;
mod layer;
mod manifest;

pub use agent::agent;
pub use layer::layer;
pub use manifest::manifest;

/// Makes a program of a target. Without libFuzzer, it runs the files that it is given.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        #[cfg(feature = "libfuzzer")]
        libfuzzer_sys::fuzz_target!(|input: &[u8]| $crate::$name(input));

        #[cfg(not(feature = "libfuzzer"))]
        fn main() -> std::io::Result<()> {
            let mut files = std::env::args_os().skip(1);
            files.try_for_each(|file| std::fs::read(file).map(|input| $crate::$name(&input)))
        }
    };
}
