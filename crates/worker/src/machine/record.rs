//! What is written down about a run before it is ready, for a later worker to adopt it by.
//!
//! The pager keeps the record, which workers of other releases read. A run that has a record may
//! have served, so it is never started again. A machine that has none has served nothing, so it may
//! be thrown away.

use forkyard_model::{Epoch, SandboxId, Shape, TokenDigest};
use forkyard_rpc::pager::VmId;
use forkyard_sys::IoContext;
use forkyard_vmm::{Kind, ProcessId};
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// A record is the version, a space, and JSON.
const VERSION: &str = "1 ";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunRecord {
    pub sandbox: SandboxId,
    pub epoch: Epoch,
    pub token: TokenDigest,
    pub machine: MachineRecord,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct MachineRecord {
    pub vm: VmId,
    pub shape: Shape,
    pub vmm: ProcessId,
    pub kind: Kind,
}

impl RunRecord {
    pub fn encode(&self) -> Result<String, Error> {
        Ok(format!("{VERSION}{}", serde_json::to_string(self).context("record a run")?))
    }

    pub fn decode(note: &str) -> Result<Self, Error> {
        let record = note.strip_prefix(VERSION).and_then(|json| serde_json::from_str(json).ok());
        record.ok_or(Error::NewerRecord)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_and_no_other_does() {
        let fixture = include_str!("../../tests/fixtures/v1.record").trim_end();
        assert_eq!(RunRecord::decode(fixture).unwrap().encode().unwrap(), fixture);
        assert!(RunRecord::decode(&fixture.replacen('1', "2", 1)).is_err());
    }
}
