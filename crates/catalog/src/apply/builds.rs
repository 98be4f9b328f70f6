//! Takes a team's builds from request to end, and moves a template's tags when a build succeeds.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use forkyard_model::limits::{
    MAX_OLD_BUILDS, MAX_OPEN_BUILDS, MAX_REASON_CHARS, MAX_TAGS, MAX_TEMPLATES,
};
use forkyard_model::{
    Blob, BuildId, SnapshotId, SnapshotName, Tag, TeamName, TemplateName, UnixMillis,
};

use super::Entry;
use crate::{
    Build, BuildFailure, BuildOptions, BuildOutput, BuildState, Key, Rejection, Row, TeamTemplate,
    TemplateChange,
};

/// How long a requested build waits for its client to upload its files.
const WAIT_FOR_START: Duration = Duration::from_secs(2 * 3600);
/// How long a running build lasts unless its gateway renews it. The lease outlasts an election.
pub const BUILD_LEASE: Duration = Duration::from_secs(90);

impl Entry<'_> {
    pub(super) fn change_template(
        &mut self,
        team: &TeamName,
        change: TemplateChange,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        use TemplateChange::*;
        self.catalog.team(team)?;
        match change {
            Request { build, name, build_options } => {
                self.request_build(team, build, name, build_options, now)
            }
            Run { build, runner, log } => self.run_build(team, build, runner, log, now),
            End { build, runner, outcome, log } => {
                self.end_build(team, build, runner, outcome, log, now)
            }
            Derive { key, from, to, copy } => self.derive(team, key, &from, to, copy, now),
            Cache { key, item } => self.cache(team, key, item, now),
            Prune => {
                self.prune(team);
                Ok(())
            }
            Tag { target, tags } => self.tag(team, &target, tags, now),
            Untag { name, tags } => {
                let mut template = self.catalog.own_template(team, &name)?.clone();
                template.tags.retain(|tag, _| !tags.contains(tag));
                self.store_template(template, now);
                Ok(())
            }
            Share { name, public } => {
                let template = self.catalog.own_template(team, &name)?.clone();
                if let Some(owner) =
                    self.catalog.index.public.get(&name).filter(|it| public && *it != team)
                {
                    return Err(Rejection::Conflict(format!(
                        "team {owner} has a public template called {name}"
                    )));
                }
                let builds = template.builds.iter().filter_map(|id| self.catalog.builds.get(id));
                let unshared: Vec<_> =
                    builds.filter_map(|it| it.product()).filter(|_| !public).collect();
                unshared.into_iter().for_each(|it| self.drop_variants_of(it.cold, Some(team)));
                self.store_template(TeamTemplate { public, ..template }, now);
                Ok(())
            }
            MakeVariant { from, id, build } => self.make_variant(team, &from, id, build, now),
            EndVariant { id, build, outcome } => {
                self.end_variant(team, id, build, outcome, now);
                Ok(())
            }
        }
    }

    fn request_build(
        &mut self,
        team: &TeamName,
        id: BuildId,
        name: TemplateName,
        build_options: BuildOptions,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        let catalog = &*self.catalog;
        if catalog.builds.contains_key(&id) {
            return Ok(());
        }
        let known = catalog.own_template(team, &name).ok().cloned();
        let is_named = catalog.index.kept_by_name.has(&(team.clone(), name.to_string()));
        if name == TemplateName::base() || name.as_str().parse::<SnapshotId>().is_ok() || is_named {
            return Err(Rejection::Conflict(format!(
                "{name} is the region's own template or a snapshot's name, or would be read as an id; choose another name"
            )));
        } else if known.is_none() && catalog.index.templates_of.count(team) >= MAX_TEMPLATES {
            return Err(Rejection::OverQuota(format!(
                "team {team} has {MAX_TEMPLATES} templates, its limit; delete some"
            )));
        }
        let mut template = known.unwrap_or(TeamTemplate {
            team: team.clone(),
            name: name.clone(),
            public: false,
            tags: BTreeMap::new(),
            builds: Vec::new(),
            build_count: 0,
            created_at: now,
            updated_at: now,
        });
        check_tags(&template, &build_options.tags)?;
        // A client that fails before it starts its build leaves it waiting, and must not be locked
        // out.
        if catalog.index.open_builds.count(team) >= MAX_OPEN_BUILDS {
            let open =
                catalog.index.open_builds.get(team).filter_map(|id| catalog.build(team, *id).ok());
            let waiting = open.filter(|it| matches!(it.state, BuildState::Waiting { .. }));
            let oldest =
                waiting.min_by_key(|it| it.created_at).map(|it| it.id).ok_or_else(|| {
                    let limit = MAX_OPEN_BUILDS;
                    Rejection::OverQuota(format!(
                        "team {team} has {limit} builds running, its limit; wait for one"
                    ))
                })?;
            self.expire_build(oldest, now);
            template = self.catalog.own_template(team, &name).cloned().unwrap_or(template);
        }
        let state = BuildState::Waiting { until: now + WAIT_FOR_START };
        let log = Vec::new();
        self.store_build(Build {
            id,
            team: team.clone(),
            template: name,
            build_options,
            state,
            log,
            created_at: now,
            updated_at: now,
        });
        template.builds.push(id);
        template.build_count += 1;
        self.store_template(template, now);
        Ok(())
    }

    fn run_build(
        &mut self,
        team: &TeamName,
        id: BuildId,
        runner: u64,
        log: Option<(Blob, u32)>,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        let mut build = self.open_build(team, id, runner)?;
        if let Some(piece) = log.filter(|piece| !build.log.contains(piece)) {
            self.consume_claim(team, piece.0)?;
            build.log.push(piece);
        }
        self.store_build(Build {
            state: BuildState::Running { runner, until: now + BUILD_LEASE },
            updated_at: now,
            ..build
        });
        Ok(())
    }

    fn end_build(
        &mut self,
        team: &TeamName,
        id: BuildId,
        runner: u64,
        outcome: Result<BuildOutput, BuildFailure>,
        log: Option<(Blob, u32)>,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        if !self.catalog.build(team, id)?.is_open() {
            return Ok(());
        }
        let mut build = self.open_build(team, id, runner)?;
        let mut template = self.catalog.own_template(team, &build.template)?.clone();
        let ready = |product: BuildOutput| {
            let [warm, cold, quiet] =
                [product.warm, product.cold, product.quiet].map(|id| self.catalog.pinned(team, id));
            let pruned = || {
                Rejection::Invalid("the cache was pruned during the build; build it again".into())
            };
            let shape = quiet.and(cold).and(warm).ok_or_else(pruned)?.shape;
            check_tags(&template, &build.build_options.tags)?;
            Ok(BuildState::Ready { shape, product: Some(product) })
        };
        build.state = match outcome.map(ready) {
            Ok(Ok(ready)) => ready,
            Ok(Err::<_, Rejection>(why)) => failed(None, &why.to_string()),
            Err(BuildFailure { step, message, sealed_message: None }) => failed(step, &message),
            Err(sealed) => BuildState::Failed(sealed),
        };
        if let Some(whole) = log.filter(|(blob, _)| self.consume_claim(team, *blob).is_ok()) {
            build.log = vec![whole];
        }
        if build.product().is_some() {
            template
                .tags
                .extend(build.build_options.tags.iter().map(|tag| (tag.clone(), (id, now))));
        }
        self.store_build(Build { updated_at: now, ..build });
        self.store_template(template, now);
        Ok(())
    }

    fn open_build(&self, team: &TeamName, id: BuildId, runner: u64) -> Result<Build, Rejection> {
        let build = self.catalog.build(team, id)?;
        match build.state {
            BuildState::Waiting { .. } => Ok(build.clone()),
            BuildState::Running { runner: own, .. } if own == runner => Ok(build.clone()),
            _ => Err(Rejection::Conflict(format!(
                "build {id} has been started already, or has ended; ask for another"
            ))),
        }
    }

    pub(super) fn expire_build(&mut self, id: BuildId, now: UnixMillis) {
        let Some(build) = self.catalog.builds.get(&id).map(|it| Build::clone(it)) else { return };
        let why = match build.state {
            BuildState::Waiting { .. } => "its client never started it",
            _ => {
                "the gateway that ran it was lost; build it again, and its finished steps are cached"
            }
        };
        let template = self.catalog.own_template(&build.team, &build.template).cloned();
        self.store_build(Build { state: failed(None, why), updated_at: now, ..build });
        template.into_iter().for_each(|template| self.store_template(template, now));
    }

    fn tag(
        &mut self,
        team: &TeamName,
        target: &SnapshotName,
        tags: BTreeSet<Tag>,
        now: UnixMillis,
    ) -> Result<(), Rejection> {
        let build = self.catalog.tagged(team, target).filter(|build| build.team == *team);
        let build = build.ok_or_else(|| self.catalog.nothing_called(team, target))?;
        let mut template = self.catalog.own_template(team, &build.template)?.clone();
        check_tags(&template, &tags)?;
        for tag in tags {
            let named = template.tags.entry(tag).or_insert((build.id, now));
            if named.0 != build.id {
                *named = (build.id, now);
            }
        }
        self.store_template(template, now);
        Ok(())
    }

    /// Deletes a template and its builds. Its sandboxes go on, and a build that is running fails.
    pub(super) fn delete_template(&mut self, template: TeamTemplate) {
        template.builds.into_iter().for_each(|build| self.forget_build(build));
        self.delete(Key::TeamTemplate(template.team, template.name));
    }

    /// Writes a template's row, releases the output of each build that no tag names, and forgets
    /// the oldest such builds.
    fn store_template(&mut self, mut template: TeamTemplate, now: UnixMillis) {
        let mut old = 0;
        for id in template.builds.clone().into_iter().rev() {
            let Ok(build) = self.catalog.build(&template.team, id).cloned() else { continue };
            if build.is_open() || template.tags.values().any(|(tagged, _)| *tagged == id) {
                continue;
            }
            old += 1;
            if old > MAX_OLD_BUILDS {
                template.builds.retain(|other| *other != id);
                self.forget_build(id);
            } else if let BuildState::Ready { shape, product: Some(_) } = build.state {
                self.store_build(Build {
                    state: BuildState::Ready { shape, product: None },
                    ..build
                });
            }
        }
        if self.catalog.own_template(&template.team, &template.name) != Ok(&template) {
            self.put(Row::TeamTemplate(TeamTemplate { updated_at: now, ..template }));
        }
    }

    fn store_build(&mut self, build: Build) {
        let old = self.catalog.builds.get(&build.id).cloned();
        if old.as_deref() != Some(&build) {
            self.put(Row::Build(build.into()));
            old.iter().for_each(|old| self.release_product(old));
        }
    }

    fn forget_build(&mut self, id: BuildId) {
        let Some(build) = self.catalog.builds.get(&id).cloned() else { return };
        self.delete(Key::Build(id));
        self.release_product(&build);
    }

    fn release_product(&mut self, build: &Build) {
        build.product().into_iter().for_each(|it| self.drop_variants_of(it.cold, None));
        build.pins().for_each(|snapshot| self.release(snapshot));
    }
}

fn failed(step: Option<String>, message: &str) -> BuildState {
    BuildState::Failed(BuildFailure {
        step,
        message: message.chars().take(MAX_REASON_CHARS).collect(),
        sealed_message: None,
    })
}

fn check_tags(template: &TeamTemplate, more: &BTreeSet<Tag>) -> Result<(), Rejection> {
    let new = more.iter().filter(|tag| !template.tags.contains_key(tag));
    if template.tags.len() + new.count() > MAX_TAGS {
        return Err(Rejection::Invalid(format!(
            "a template has at most {MAX_TAGS} tags; remove some"
        )));
    }
    for tag in more.iter().filter(|tag| **tag != Tag::default()) {
        format!("{}:{tag}", template.name).parse::<SnapshotName>().map_err(|_| {
            Rejection::Invalid(format!(
                "{}:{tag} is over 63 characters; shorten the name or the tag",
                template.name
            ))
        })?;
    }
    Ok(())
}
