//! Teams' templates, their builds, and what builds have cached. The rows are stored, so a field
//! keeps its name and meaning for good.

use std::collections::{BTreeMap, BTreeSet};

use forkyard_model::{
    Blob, BuildId, CacheKey, Contents, Sealed, Shape, SnapshotId, SnapshotName, Tag, TeamName,
    TemplateName, UnixMillis,
};
use serde::{Deserialize, Serialize};

use crate::{Catalog, Rejection, Snapshot};

/// What E2B's code interpreter SDK calls the stock template.
const INTERPRETER_ALIAS: (&str, &str) = ("code-interpreter-v1", "code-interpreter");

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TeamTemplate {
    pub team: TeamName,
    pub name: TemplateName,
    /// Every team may start sandboxes from it. No two that are public share a name.
    pub public: bool,
    /// Each names a build that is ready, and says since when.
    pub tags: BTreeMap<Tag, (BuildId, UnixMillis)>,
    /// Those that it remembers, oldest first.
    pub builds: Vec<BuildId>,
    pub build_count: u64,
    pub created_at: UnixMillis,
    pub updated_at: UnixMillis,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    pub id: BuildId,
    pub team: TeamName,
    pub template: TemplateName,
    #[serde(rename = "wish")]
    pub build_options: BuildOptions,
    pub state: BuildState,
    /// Its log, in pieces, each with its count of lines.
    pub log: Vec<(Blob, u32)>,
    pub created_at: UnixMillis,
    pub updated_at: UnixMillis,
}

/// What a build was asked for. A size that is absent is that of what it starts from.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuildOptions {
    pub tags: BTreeSet<Tag>,
    pub vcpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    pub free_disk_mib: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum BuildState {
    /// For its client's uploads.
    Waiting {
        until: UnixMillis,
    },
    /// The gateway that chose `runner` is building it, and fails it if it stops saying so.
    Running {
        runner: u64,
        until: UnixMillis,
    },
    /// It has its product while a tag names it.
    Ready {
        shape: Shape,
        product: Option<BuildOutput>,
    },
    Failed(BuildFailure),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuildFailure {
    /// `base`, a step's number from 1, or `finalize`.
    pub step: Option<String>,
    /// It is empty if there is a `sealed_message`.
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed_message: Option<Sealed>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuildOutput {
    /// With its servers running. Sandboxes start from it.
    pub warm: SnapshotId,
    /// A disk that starts them when it boots, for when no worker can restore `warm`.
    pub cold: SnapshotId,
    /// What other builds start from. Nothing of the template's is running in it.
    pub quiet: SnapshotId,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cached {
    pub team: TeamName,
    pub key: CacheKey,
    pub item: Item,
    pub used_at: UnixMillis,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Item {
    Step(SnapshotId),
    Upload(Blob),
}

/// What a build from a template starts from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuildBase {
    pub snapshot: SnapshotId,
    pub shape: Shape,
    pub contents: Contents,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum TemplateChange {
    /// Makes a build that waits, and its template if that is new.
    Request {
        build: BuildId,
        name: TemplateName,
        #[serde(rename = "wish")]
        build_options: BuildOptions,
    },
    /// Starts a build or renews its lease. `log` follows the pieces that it has.
    Run {
        build: BuildId,
        runner: u64,
        log: Option<(Blob, u32)>,
    },
    /// `log` replaces the pieces that it has.
    End {
        build: BuildId,
        runner: u64,
        outcome: Result<BuildOutput, BuildFailure>,
        log: Option<(Blob, u32)>,
    },
    /// Caches a copy of a template's `BuildBase` in another shape. It shares all of its objects.
    Derive {
        key: CacheKey,
        from: SnapshotName,
        to: BuildBase,
        copy: SnapshotId,
    },
    /// A snapshot that was kept stops being so, and an upload's claim is spent.
    Cache {
        key: CacheKey,
        item: Item,
    },
    Prune,
    Tag {
        target: SnapshotName,
        tags: BTreeSet<Tag>,
    },
    Untag {
        name: TemplateName,
        tags: BTreeSet<Tag>,
    },
    Share {
        name: TemplateName,
        public: bool,
    },
}

impl Build {
    pub fn is_open(&self) -> bool {
        self.deadline().is_some()
    }

    pub(crate) fn deadline(&self) -> Option<UnixMillis> {
        match self.state {
            BuildState::Waiting { until } | BuildState::Running { until, .. } => Some(until),
            BuildState::Ready { .. } | BuildState::Failed(_) => None,
        }
    }

    pub fn product(&self) -> Option<BuildOutput> {
        match self.state {
            BuildState::Ready { product, .. } => product,
            _ => None,
        }
    }

    pub(crate) fn pins(&self) -> impl Iterator<Item = SnapshotId> + use<> {
        self.product().into_iter().flat_map(|it| [it.warm, it.cold, it.quiet])
    }
}

impl Catalog {
    pub fn team_templates(&self, team: &TeamName) -> impl Iterator<Item = &TeamTemplate> + use<'_> {
        let team = team.clone();
        let names = self.index.templates_of.get(&team);
        names.filter_map(move |name| self.team_templates.get(&(team.clone(), name.clone())))
    }

    pub fn public_templates(&self) -> impl Iterator<Item = &TeamTemplate> {
        self.index.public.iter().filter_map(|(name, team)| self.own_template(team, name).ok())
    }

    pub fn own_template(
        &self,
        team: &TeamName,
        name: &TemplateName,
    ) -> Result<&TeamTemplate, Rejection> {
        let found = self.team_templates.get(&(team.clone(), name.clone()));
        found.ok_or_else(|| self.unknown_template(team, name.clone()))
    }

    /// The team's own, or else a public one.
    pub fn visible_template(&self, team: &TeamName, name: &TemplateName) -> Option<&TeamTemplate> {
        let find = |name: &TemplateName| {
            let of = |team: &TeamName| self.team_templates.get(&(team.clone(), name.clone()));
            let public = || of(self.index.public.get(name)?);
            // One whose first build has yet to succeed hides nothing.
            of(team).filter(|own| !own.tags.is_empty()).or_else(public).or_else(|| of(team))
        };
        let (alias, stock) = INTERPRETER_ALIAS;
        find(name).or_else(|| find(&stock.parse().ok().filter(|_| name.as_str() == alias)?))
    }

    pub fn build(&self, team: &TeamName, id: BuildId) -> Result<&Build, Rejection> {
        let found = self.builds.get(&id).filter(|build| build.team == *team);
        found.map(AsRef::as_ref).ok_or_else(|| Rejection::NotFound(format!("build {id}")))
    }

    /// What `name` or `name:tag` stands for.
    pub(crate) fn tagged(&self, team: &TeamName, name: &SnapshotName) -> Option<&Build> {
        let (name, tag) = name.split().ok()?;
        let (build, _) = self.visible_template(team, &name)?.tags.get(&tag.unwrap_or_default())?;
        self.builds.get(build).map(AsRef::as_ref)
    }

    /// A step that no worker could restore is as good as absent.
    pub fn cached(&self, team: &TeamName, key: CacheKey) -> Option<Item> {
        self.cache.get(&(team.clone(), key)).map(|it| it.item).filter(|item| match item {
            Item::Step(id) => self.snapshot(*id).is_some_and(|it| self.has_a_worker(it)),
            Item::Upload(_) => true,
        })
    }

    pub fn build_base(&self, team: &TeamName, name: &SnapshotName) -> Result<BuildBase, Rejection> {
        let choices: Vec<_> =
            match (self.template_called(name), self.tagged(team, name).and_then(Build::product)) {
                (Some(base), _) => self.builds_of(base).collect(),
                (None, product) => {
                    product.and_then(|it| self.snapshot(it.quiet)).into_iter().collect()
                }
            };
        // Workers can restore builds of `base` with hardware that they no longer give new guests.
        let live = || self.workers().filter(|worker| !worker.silent);
        let current = choices.iter().find(|it| live().any(|worker| worker.offer.would_build(it)));
        let warm = current.or_else(|| choices.iter().find(|it| self.has_a_worker(it)));
        let warm = warm.map(|it| (it, it.contents));
        let (found, contents) = warm
            .or(choices.first().map(|it| (it, Contents::DiskOnly)))
            .ok_or_else(|| self.nothing_called(team, name))?;
        Ok(BuildBase { snapshot: found.id, shape: found.shape, contents })
    }

    pub(crate) fn has_a_worker(&self, snapshot: &Snapshot) -> bool {
        self.workers().any(|worker| !worker.silent && snapshot.suits(&worker.offer))
    }

    /// One of the team's that a build or its cache holds.
    pub(crate) fn pinned(&self, team: &TeamName, id: SnapshotId) -> Option<&Snapshot> {
        let found = self.snapshot(id).filter(|_| self.index.pins.contains_key(&id));
        found.filter(|snapshot| snapshot.team.as_ref() == Some(team))
    }

    /// Why `name` stands for no template and no snapshot.
    pub(crate) fn nothing_called(&self, team: &TeamName, name: &SnapshotName) -> Rejection {
        match name.split() {
            Ok((stem, tag)) if self.visible_template(team, &stem).is_some() => {
                Rejection::NotFound(format!(
                    "a ready build of template {stem} with the tag {}",
                    tag.unwrap_or_default()
                ))
            }
            Ok((stem, None)) if name.as_str().parse::<SnapshotId>().is_err() => {
                self.unknown_template(team, stem)
            }
            _ => Rejection::UnknownSnapshot(name.to_string()),
        }
    }
}
