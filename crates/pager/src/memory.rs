mod external;
mod mapped;

pub use external::ExternalMemory;
pub use mapped::{Capture, MappedMemory};
