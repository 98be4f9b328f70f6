//! The calls about teams' templates and their builds.

use forkyard_catalog::{Catalog, Command, TeamTemplate};
use forkyard_model::Tag;
use forkyard_rpc::control::*;

use crate::context::RequestContext;
use crate::node::{Node, now};

impl Node {
    pub(super) async fn change_template(
        &self,
        context: &RequestContext,
        ChangeTemplate { team, change }: ChangeTemplate,
    ) -> Answer<()> {
        self.write(context, Command::Template { team, change, now: now() }).await
    }

    pub(super) async fn templates(
        &self,
        _: &RequestContext,
        ListTemplates { team, called }: ListTemplates,
    ) -> Answer<TemplateViews> {
        self.read(|catalog| {
            let Some(name) = called else {
                let others = catalog.public_templates().filter(|it| it.team != team);
                let all = catalog.team_templates(&team).chain(others);
                return Ok(all.map(|it| view(catalog, &team, it, false)).collect());
            };
            let own = catalog.own_template(&team, &name);
            let found =
                own.or_else(|unknown| catalog.visible_template(&team, &name).ok_or(unknown))?;
            Ok(vec![view(catalog, &team, found, true)])
        })
        .await
    }

    pub(super) async fn build(
        &self,
        _: &RequestContext,
        GetBuild { team, id }: GetBuild,
    ) -> Answer<Build> {
        self.read(|catalog| catalog.build(&team, id).cloned()).await
    }

    pub(super) async fn cached(
        &self,
        _: &RequestContext,
        GetCached { team, key }: GetCached,
    ) -> Answer<Option<Item>> {
        self.read(|catalog| Ok(catalog.cached(&team, key))).await
    }

    pub(super) async fn build_base(
        &self,
        _: &RequestContext,
        GetBuildBase { team, name }: GetBuildBase,
    ) -> Answer<BuildBase> {
        self.read(|catalog| catalog.build_base(&team, &name)).await
    }
}

fn view(
    catalog: &Catalog,
    asking: &TeamName,
    template: &TeamTemplate,
    whole: bool,
) -> TemplateView {
    let default = template.tags.get(&Tag::default()).map(|(build, _)| *build);
    let builds =
        template.builds.iter().rev().filter_map(|id| catalog.build(&template.team, *id).ok());
    let builds = builds.filter(|build| build.team == *asking || build.product().is_some());
    let builds =
        builds.enumerate().filter(|(age, build)| whole || *age == 0 || Some(build.id) == default);
    let builds = builds.map(|(_, build)| Build { log: Vec::new(), ..build.clone() }).collect();
    TemplateView { template: template.clone(), builds }
}
