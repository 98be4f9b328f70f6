//! Adds the builds of the region's own templates, and replaces a build with one of a newer edition.

use forkyard_model::{
    Compat, Contents, Incarnation, LayerUse, Shape, SnapshotId, TemplateName, WorkerName,
};

use super::Entry;
use crate::{Edition, Rejection, Row, Snapshot, Template};

impl Entry<'_> {
    pub(super) fn add_template(
        &mut self,
        name: TemplateName,
        (worker, incarnation): (&WorkerName, Incarnation),
        id: SnapshotId,
        shape: Shape,
        layers: Vec<LayerUse>,
        edition: Option<Edition>,
    ) -> Result<(), Rejection> {
        let offer = &self.catalog.current_worker(worker, incarnation)?.offer;
        let compat = offer.booted();
        let is_wanted = |it: &Template| !self.catalog.builds_of(it).any(|it| offer.would_build(it));
        let known = self.catalog.template(&name);
        let replaces = edition.as_ref().and_then(|it| it.replaces);
        let replaces = replaces.filter(|old| known.is_some_and(|it| it.snapshots.contains(old)));
        let template = match replaces {
            Some(_) => known.cloned(),
            None => self.template_without_build(&name, &compat).filter(is_wanted),
        };
        let Some(mut template) = template else { return Ok(()) };
        if self.catalog.snapshot(id).is_some() {
            return Err(Rejection::IdTaken(id.to_string()));
        }
        self.catalog.check_live(&layers)?;
        let build = Snapshot {
            id,
            team: None,
            manifest: id,
            shape,
            compat,
            origin: worker.clone(),
            layers,
            contents: Contents::Everything,
            pending: None,
            kept: None,
        };
        template.editions.extend(edition.map(|it| (id, it.name)));
        match replaces {
            Some(old) => self.replace_build(template, old, build),
            None => self.add_build(template, build),
        }
        // The build's row names its objects now, and its worker will use the build for as long as
        // that worker runs.
        self.drop_holds(worker, vec![id], &[]);
        Ok(())
    }

    /// The template of that name, or a new one, unless it has a build for that kind of worker
    /// already.
    pub(super) fn template_without_build(
        &self,
        name: &TemplateName,
        compat: &Compat,
    ) -> Option<Template> {
        let known = self.catalog.template(name).cloned();
        let template = known.unwrap_or(Template {
            name: name.clone(),
            snapshots: Vec::new(),
            editions: [].into(),
            replaced: Vec::new(),
        });
        let is_built = self.catalog.builds_of(&template).any(|build| build.compat == *compat);
        (!is_built).then_some(template)
    }

    pub(super) fn add_build(&mut self, mut template: Template, build: Snapshot) {
        self.reassign_suited(&build);
        template.snapshots.push(build.id);
        self.put_snapshot(build);
        self.put(Row::Template(template));
    }

    /// Puts the build `new` in the place of `old`. A replaced build stays while it is in use, so
    /// that no team is charged for its layers. Replaced builds that have fallen out of use are
    /// released.
    fn replace_build(&mut self, mut template: Template, old: SnapshotId, new: Snapshot) {
        // A worker chooses the first build that suits it, so the order must stay.
        template.snapshots.iter_mut().filter(|id| **id == old).for_each(|id| *id = new.id);
        template.editions.remove(&old);
        self.drop_variants_of(old, None);
        let replaced = template.replaced.iter().copied().chain([old]);
        let (used, unused): (_, Vec<_>) =
            replaced.partition(|id| self.catalog.is_build_in_use(*id));
        self.reassigned.extend(self.catalog.workers().map(|it| it.offer.name.clone()));
        self.put_snapshot(new);
        self.put(Row::Template(Template { replaced: used, ..template }));
        unused.into_iter().for_each(|id| self.release(id));
    }

    /// Tells the workers that can start sandboxes from that build.
    pub(super) fn reassign_suited(&mut self, build: &Snapshot) {
        let offers = self.catalog.workers().map(|worker| &worker.offer);
        self.reassigned.extend(offers.filter(|it| build.suits(it)).map(|it| it.name.clone()));
    }
}
