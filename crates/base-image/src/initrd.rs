//! The initial RAM disk: the agent, and the drivers that it loads to reach the root disk.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use cpio::NewcBuilder;
use cpio::newc::ModeFileType;

use crate::error::{Error, cannot};

pub struct Module {
    /// The file's name, `NN-name.ko` or `init-NN-name.ko`, so that names sort in loading order.
    pub name: String,
    pub code: Vec<u8>,
}

/// The drivers in a folder, in the order in which they load.
pub fn modules_in(folder: &Path) -> Result<Vec<Module>, Error> {
    let read = |entry: io::Result<fs::DirEntry>| {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        Ok(Module { name, code: fs::read(entry.path())? })
    };
    let modules = fs::read_dir(folder).and_then(|entries| entries.map(read).collect());
    let mut modules: Vec<Module> = modules.map_err(cannot("read", folder))?;
    modules.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(modules)
}

/// Makes the initrd's cpio archive. The same inputs always give the same bytes.
pub fn pack(agent: &[u8], modules: &[Module]) -> Result<Vec<u8>, Error> {
    let entry = |name: &str, kind, mode| NewcBuilder::new(name).mode(mode).set_mode_file_type(kind);
    let mut archive = Vec::new();
    for name in ["dev", "modules", "proc", "root", "sys"] {
        append(&mut archive, name, entry(name, ModeFileType::Directory, 0o755), &[])?;
    }
    // The kernel opens this for the first process's standard streams, before /dev is mounted.
    let console = entry("dev/console", ModeFileType::Char, 0o600).rdev_major(5).rdev_minor(1);
    append(&mut archive, "the console", console, &[])?;
    append(&mut archive, "the agent", entry("init", ModeFileType::Regular, 0o755), agent)?;
    for module in modules {
        let name = format!("modules/{}", module.name);
        append(&mut archive, &name, entry(&name, ModeFileType::Regular, 0o644), &module.code)?;
    }
    Ok(cpio::newc::trailer(archive).expect("writing to memory cannot fail"))
}

fn append(archive: &mut Vec<u8>, name: &str, entry: NewcBuilder, data: &[u8]) -> Result<(), Error> {
    let size = u32::try_from(data.len())
        .map_err(|_| Error::TooLarge { name: name.to_owned(), bytes: data.len() })?;
    let mut file = entry.write(archive, size);
    file.write_all(data).and_then(|()| file.finish()).expect("writing to memory cannot fail");
    Ok(())
}
