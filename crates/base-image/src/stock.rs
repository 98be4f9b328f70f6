//! The stock templates. Each is a Dockerfile, and a script that gets its packages on the host, from
//! the host's own sources, so that no guest needs the internet.

use std::fs;
use std::path::{Path, PathBuf};

use crate::cache::Cache;
use crate::error::{Error, cannot};
use crate::{Settings, system, tool};

/// Prefixes of the environment variables that tell pip and micromamba of mirrors and root CAs.
const INHERITED: [&str; 8] =
    ["CONDA_", "CURL_CA", "HOME", "HTTP", "MAMBA_", "PIP_", "REQUESTS_CA", "SSL_CERT"];

pub struct Stock {
    pub name: &'static str,
    pub vcpus: u32,
    pub memory_mib: u32,
    /// The script that runs on the host and writes `out/layer.tar`.
    script: &'static str,
    files: &'static [(&'static str, &'static str)],
}

macro_rules! stock {
    ($name:literal, $vcpus:literal, $memory_mib:literal $(, $file:literal)*) => {
        Stock {
            name: $name,
            vcpus: $vcpus,
            memory_mib: $memory_mib,
            script: include_str!(concat!("stock/", $name, "/host.sh")),
            files: &[
                ("Dockerfile", include_str!(concat!("stock/", $name, "/Dockerfile"))),
                $(($file, include_str!(concat!("stock/", $name, "/", $file)))),*
            ],
        }
    };
}

pub const STOCK: [Stock; 4] = [
    stock!("agent", 2, 2048),
    stock!("browser", 2, 2048, "nginx.conf", "start.sh"),
    stock!(
        "code-interpreter",
        1,
        1024,
        "after-fork.sh",
        "interpreter/__init__.py",
        "interpreter/charts.py",
        "interpreter/contexts.py",
        "interpreter/kernel.py",
        "interpreter/server.py"
    ),
    stock!("postgres-16", 1, 1024),
];

impl Stock {
    pub fn called(name: &str) -> Option<&'static Self> {
        let name = if name == "code-interpreter-v1" { "code-interpreter" } else { name };
        STOCK.iter().find(|stock| stock.name == name)
    }

    /// Fills `into` with the template's Dockerfile and all the files that the Dockerfile copies.
    /// Unless `cache` has recent packages, this needs root and takes minutes.
    pub fn context(&self, cache: &Path, into: &Path) -> Result<(), Error> {
        let settings = Settings::default().checked()?;
        let recipe = blake3::Hasher::new()
            .update(self.script.as_bytes())
            .update(system::DEBIAN.as_bytes())
            .update(settings.suite.as_deref().unwrap_or_default().as_bytes())
            .finalize();
        let packed = Cache::at(cache)?
            .stock(&recipe, settings.max_age(), |work| self.fetch(work, &settings))?;
        for (name, text) in self.files {
            let path = into.join(name);
            let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
            folder.and_then(|()| fs::write(&path, text)).map_err(cannot("write", &path))?;
        }
        let link = into.join("layer.tar");
        std::os::unix::fs::symlink(packed.join("layer.tar"), &link).map_err(cannot("write", &link))
    }

    fn fetch(&self, work: &Path, settings: &Settings) -> Result<PathBuf, Error> {
        let mut script = system::prepare(work, self.script, settings)?;
        let out = work.join("out");
        fs::create_dir(&out).map_err(cannot("create", &out))?;
        script.envs(std::env::vars_os().filter(|(name, _)| {
            INHERITED.iter().any(|it| name.as_encoded_bytes().starts_with(it.as_bytes()))
        }));
        script.envs(which::which("micromamba").map(|path| ("MICROMAMBA", path)));
        tool::run("getting the template's packages", script)?;
        system::make_read_only_and_sync(&out).map_err(cannot("save", &out))?;
        Ok(out)
    }
}
