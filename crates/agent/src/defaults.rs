//! What a template's build has decided for its sandboxes. It is a file on the disk, so a boot finds it.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use forkyard_agent_protocol::build::{self, ImageConfig, Instructions};
use serde::{Deserialize, Serialize};

const FILE: &str = "etc/forkyard/template.json";

/// A template's settings. They are stored on its disk, so fields may be added but never changed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Defaults {
    /// The version is zero in a guest that no build has made.
    pub version: u32,
    pub env: BTreeMap<String, String>,
    /// The build's `ARG` variables, which exist only while the template is being built.
    pub arguments: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub start: Option<String>,
    pub ready: Option<String>,
    /// The user that runs the start and ready commands, and the folder that they run in.
    pub start_as: (Option<String>, Option<String>),
    /// Whether a boot runs `start`.
    pub armed: bool,
    /// Whether the disk came from an image, and so lacks what `base` has been given.
    pub from_image: bool,
    #[serde(skip_serializing_if = "Instructions::is_empty")]
    pub instructions: Instructions,
}

impl Defaults {
    pub const VERSION: u32 = 1;

    /// A guest whose owner has damaged the file boots all the same.
    pub fn under(root: &Path) -> Self {
        serde_json::from_slice(&fs::read(root.join(FILE)).unwrap_or_default()).unwrap_or_default()
    }

    pub fn save(&self) -> io::Result<()> {
        let file = Path::new("/").join(FILE);
        file.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(file, serde_json::to_vec_pretty(self)?)
    }

    pub fn init(&self) -> Option<&str> {
        self.start.as_deref().map(str::trim).filter(|start| build::is_init(start))
    }

    pub fn config(&self) -> ImageConfig {
        ImageConfig {
            env: Some(self.env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
            user: self.user.clone(),
            working_dir: self.workdir.clone(),
            instructions: self.instructions.clone(),
        }
    }
}

#[test]
fn the_first_version_is_read() {
    let stored = r#"{"version":1,"env":{"A":"1"},"arguments":{},"user":"app","workdir":"/app",
        "start":"/sbin/init","ready":"true","start_as":["root","/"],"armed":true,"from_image":true}"#;
    let defaults: Defaults = serde_json::from_str(stored).unwrap();
    assert_eq!(defaults.init(), Some("/sbin/init"));
    assert_eq!(
        serde_json::to_value(defaults).unwrap(),
        stored.parse::<serde_json::Value>().unwrap()
    );
}
