//! Finds templates, builds and cached steps by the names that users give them.

use std::collections::BTreeSet;

use forkyard_model::{
    BuildId, CacheKey, Contents, SnapshotId, SnapshotName, TeamName, TemplateName,
};

use crate::{Build, BuildBase, Catalog, Item, Rejection, Snapshot, TeamTemplate, Template};

/// What E2B's code interpreter SDK calls the stock template.
const INTERPRETER_ALIAS: (&str, &str) = ("code-interpreter-v1", "code-interpreter");

/// How many templates an error offers in place of an unknown one.
const MAX_ALTERNATIVES: usize = 20;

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

    /// The team's own template of that name, or else a public one.
    pub fn visible_template(&self, team: &TeamName, name: &TemplateName) -> Option<&TeamTemplate> {
        let find = |name: &TemplateName| {
            let of = |team: &TeamName| self.team_templates.get(&(team.clone(), name.clone()));
            let public = || of(self.index.public.get(name)?);
            // A template whose first build has yet to succeed does not hide a public one.
            of(team).filter(|own| !own.tags.is_empty()).or_else(public).or_else(|| of(team))
        };
        let (alias, stock) = INTERPRETER_ALIAS;
        find(name).or_else(|| find(&stock.parse().ok().filter(|_| name.as_str() == alias)?))
    }

    pub fn build(&self, team: &TeamName, id: BuildId) -> Result<&Build, Rejection> {
        let found = self.builds.get(&id).filter(|build| build.team == *team);
        found.map(AsRef::as_ref).ok_or_else(|| Rejection::NotFound(format!("build {id}")))
    }

    /// The build that `name` or `name:tag` stands for.
    pub(crate) fn tagged(&self, team: &TeamName, name: &SnapshotName) -> Option<&Build> {
        let (name, tag) = name.split().ok()?;
        let (build, _) = self.visible_template(team, &name)?.tags.get(&tag.unwrap_or_default())?;
        self.builds.get(build).map(AsRef::as_ref)
    }

    /// A team's cached item. A step that no worker could restore counts as absent.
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

    /// The snapshot, if it is the team's and a build, the build cache or a variant uses it.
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

    pub(crate) fn template_called(&self, name: &SnapshotName) -> Option<&Template> {
        self.template(&name.as_str().parse().ok()?)
    }

    pub(crate) fn unknown_template(&self, team: &TeamName, name: TemplateName) -> Rejection {
        let built = self
            .team_templates(team)
            .chain(self.public_templates())
            .filter(|it| !it.tags.is_empty());
        let known = self.templates().map(|it| &it.name).chain(built.map(|it| &it.name));
        let known: BTreeSet<_> = known.take(MAX_ALTERNATIVES).cloned().collect();
        Rejection::UnknownTemplate { name, known: known.into_iter().collect() }
    }

    pub(crate) fn builds_of<'a>(&'a self, of: &'a Template) -> impl Iterator<Item = &'a Snapshot> {
        of.snapshots.iter().filter_map(|id| self.snapshot(*id))
    }
}
