//! Resolves what new sandboxes start from and inherit. Planning and applying both do so here.

use std::collections::BTreeMap;
use std::sync::Arc;

use forkyard_model::limits::{MAX_FORK_BYTES, MAX_FORK_WIDTH};
use forkyard_model::{
    Network, SandboxId, Sealed, Setting, Shape, Size, SnapshotName, Spec, TeamName, TemplateName,
    TokenDigest,
};
use serde::{Deserialize, Serialize};

use crate::{BuildOutput, Catalog, Rejection, Requester, Sandbox, Snapshot, VariantId};

/// A sandbox that is yet to be placed. The requester chooses its id and token, so that a repeated
/// request is recognised.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewSandbox {
    pub id: SandboxId,
    pub team: TeamName,
    pub token: TokenDigest,
    /// The metadata, variables and settings are laid over those that the sandbox inherits.
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, Sealed>,
    pub settings: Vec<Setting>,
    /// A network policy to use instead of the inherited one.
    pub network: Option<Arc<Network>>,
}

impl NewSandbox {
    /// A sandbox that changes nothing of what it inherits.
    pub fn new(id: SandboxId, team: TeamName, token: TokenDigest) -> Self {
        Self {
            id,
            team,
            token,
            metadata: BTreeMap::new(),
            env: BTreeMap::new(),
            settings: Vec::new(),
            network: None,
        }
    }
}

/// What a fork starts from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    /// A running or paused sandbox. A paused one stays paused.
    Sandbox(SandboxId),
    /// The name of a template, or the name or id of a kept snapshot.
    Named(SnapshotName),
}

/// What the sandboxes of one create or fork start from, and what they inherit.
pub(crate) struct ResolvedSource<'a> {
    /// The snapshots to start from, at most one for each kind of worker.
    pub builds: Vec<Snapshot>,
    /// The running sandbox that must be captured. `builds` then has only its `next_capture`.
    pub running: Option<&'a Sandbox>,
    pub team: TeamName,
    pub template: TemplateName,
    pub parent: Option<&'a SandboxId>,
    /// The variant of the template that `builds` has, if the request is for another size.
    pub variant: Option<VariantId>,
    spec: Arc<Spec>,
}

impl ResolvedSource<'_> {
    /// The spec of each of `new_sandboxes`, if all are within the limits and their team's quotas.
    pub fn specs<'n>(
        &self,
        catalog: &Catalog,
        new_sandboxes: impl ExactSizeIterator<Item = &'n NewSandbox>,
    ) -> Result<Vec<Arc<Spec>>, Rejection> {
        let width = new_sandboxes.len();
        if !(1..=MAX_FORK_WIDTH).contains(&width) {
            return Err(Rejection::ForkWidth(width));
        }
        self.spec.check()?;
        let mut bytes = 0;
        let overlay = |(index, new_sandbox): (usize, &NewSandbox)| {
            let NewSandbox { metadata, env, settings, network, .. } = new_sandbox;
            let mut spec = self.spec.clone();
            if !(metadata.is_empty() && env.is_empty() && settings.is_empty() && network.is_none())
            {
                let own = Arc::make_mut(&mut spec);
                own.metadata.extend(metadata.clone());
                own.env.extend(env.clone());
                own.policy = own.policy.with(settings);
                own.network = network.as_ref().unwrap_or(&own.network).clone();
                own.check().map_err(|cause| {
                    Rejection::Invalid(format!("child {index}, with what it inherits: {cause}"))
                })?;
            }
            let policy = catalog.with_defaults(spec.policy);
            if policy != spec.policy {
                Arc::make_mut(&mut spec).policy = policy;
            }
            bytes += spec.bytes();
            if bytes > MAX_FORK_BYTES {
                return Err(Rejection::Invalid(format!(
                    "the metadata, environments and network policies of {width} children come to \
                     more than {MAX_FORK_BYTES} bytes; fork {index} or fewer at a time"
                )));
            }
            Ok(spec)
        };
        let specs = new_sandboxes.enumerate().map(overlay).collect::<Result<_, _>>()?;
        // Builds for different kinds of worker may differ, and any may be chosen.
        let largest = self.builds.iter().map(|build| build.shape).reduce(|a, b| Shape {
            vcpus: a.vcpus.max(b.vcpus),
            memory_mib: a.memory_mib.max(b.memory_mib),
            ..a
        });
        largest.map_or(Ok(()), |shape| catalog.check_creation_quotas(&self.team, width, shape))?;
        Ok(specs)
    }
}

impl Catalog {
    pub(crate) fn resolve_fork_source(
        &self,
        team: &TeamName,
        source: &Source,
    ) -> Result<ResolvedSource<'_>, Rejection> {
        let id = match source {
            Source::Sandbox(id) => id,
            Source::Named(name) => {
                let unknown = || Rejection::UnknownSnapshot(name.to_string());
                let mut resolved = self.resolve_name(team, name).ok_or_else(unknown)?;
                // A kept snapshot does not stop its source's volumes from being deleted.
                if !resolved.spec.mounts.is_empty() {
                    Arc::make_mut(&mut resolved.spec)
                        .mounts
                        .retain(|it| self.volumes.contains_key(&it.volume));
                }
                return Ok(resolved);
            }
        };
        self.check_owner(team, id)?;
        let (sandbox, snapshot) = self.with_snapshot(id)?;
        let running = (!sandbox.is_paused()).then(|| self.capturable(id)).transpose()?;
        Ok(ResolvedSource {
            builds: vec![if running.is_some() { self.next_capture(id)? } else { snapshot.clone() }],
            running,
            team: team.clone(),
            template: sandbox.template.clone(),
            parent: Some(&sandbox.id),
            variant: None,
            spec: sandbox.spec.clone(),
        })
    }

    /// Resolves the source of a create, which inherits only the environment of a kept snapshot's
    /// spec.
    pub(crate) fn resolve_create_source(
        &self,
        team: &TeamName,
        name: &SnapshotName,
        spec: &Arc<Spec>,
        size: Size,
    ) -> Result<ResolvedSource<'_>, Rejection> {
        let mut resolved =
            self.resolve_name(team, name).ok_or_else(|| self.nothing_called(team, name))?;
        for mount in &spec.mounts {
            self.volume(&Requester::Team(team.clone()), mount.volume)?;
        }
        self.resize_source(&mut resolved, name, size)?;
        let inherited = std::mem::replace(&mut resolved.spec, spec.clone());
        for (name, value) in &inherited.env {
            Arc::make_mut(&mut resolved.spec)
                .env
                .entry(name.clone())
                .or_insert_with(|| value.clone());
        }
        Ok(resolved)
    }

    /// Resolves the name of `base`, of a kept snapshot or of a team's template, or the id of a
    /// snapshot that a build goes on from or a variant is being made from.
    fn resolve_name(&self, team: &TeamName, name: &SnapshotName) -> Option<ResolvedSource<'_>> {
        let fresh = |builds, template: &TemplateName| {
            let team = team.clone();
            let template = template.clone();
            Some(ResolvedSource {
                builds,
                running: None,
                team,
                template,
                parent: None,
                variant: None,
                spec: Arc::default(),
            })
        };
        if let Some(template) = self.template_called(name) {
            fresh(self.builds_of(template).cloned().collect(), &template.name)
        } else if let Ok((snapshot, kept)) = self.kept_as(team, name) {
            let resolved = fresh(vec![snapshot.clone()], &kept.template)?;
            Some(ResolvedSource { parent: Some(&kept.source), spec: kept.spec.clone(), ..resolved })
        } else if let Some(build) = self.tagged(team, name) {
            let BuildOutput { warm, cold, .. } = build.product()?;
            let warm = self.snapshot(warm).filter(|warm| self.has_a_worker(warm));
            fresh(vec![warm.or(self.snapshot(cold))?.clone()], &build.template)
        } else {
            let id = name.as_str().parse().ok()?;
            let step = self.pinned(team, id).or_else(|| self.source_in_making(team, id))?;
            fresh(vec![step.clone()], &TemplateName::base())
        }
    }
}
