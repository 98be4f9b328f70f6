//! A build's base and steps as the SDKs send them, checked and made into a [`Plan`].

use forkyard_agent_protocol::build::Step;
use forkyard_agent_protocol::envd::ProcessConfig;
use forkyard_api_types::{BaseRequest, BuildStep, Layers, RegistryLogin, StartBuildRequest};
use forkyard_model::check_env;
use forkyard_model::limits::MAX_BUILD_STEPS;
use forkyard_registry::{Login, MAX_LAYERS};

use crate::builds::{Base, Plan, PlannedStep};

const MAX_LABEL_CHARS: usize = 200;

fn planned_step(request: BuildStep) -> Result<PlannedStep, String> {
    let kind = request.r#type.trim().to_ascii_uppercase();
    let args = request.args.unwrap_or_default();
    let given = |at: usize| args.get(at).filter(|it| !it.is_empty()).cloned();
    let pairs = || {
        let (pairs, []) = args.as_chunks() else {
            return Err("each name needs a value".to_owned());
        };
        let pairs: Vec<_> =
            pairs.iter().map(|[name, value]: &[String; 2]| (name.clone(), value.clone())).collect();
        check_env(&pairs.iter().cloned().collect())
            .map(|()| pairs)
            .map_err(|error| error.to_string())
    };
    let step = match (kind.as_str(), &args[..]) {
        ("RUN", [line] | [line, _]) => {
            let ProcessConfig { cmd, args, .. } = ProcessConfig::shell(line);
            Step::Run { arguments: [vec![cmd], args].concat(), user: given(1) }
        }
        ("EXEC", [_, ..]) => Step::Run { arguments: args.clone(), user: None },
        ("COPY", [source, destination, rest @ ..]) if rest.len() <= 2 => {
            let octal = |mode: String| {
                u32::from_str_radix(&mode, 8)
                    .ok()
                    .filter(|it| *it <= 0o7777)
                    .ok_or(format!("{mode:?} is not a mode in octal"))
            };
            Step::Copy {
                source: source.clone(),
                destination: destination.clone(),
                owner: given(2),
                mode: given(3).map(octal).transpose()?,
            }
        }
        ("UNPACK", [destination] | [destination, _]) => {
            Step::Unpack { destination: destination.clone(), owner: given(1) }
        }
        ("ENV", _) => Step::Env(pairs()?),
        ("ARG", _) => Step::Arg(pairs()?),
        ("USER", [user]) if !user.trim().is_empty() => Step::User(user.trim().to_owned()),
        ("WORKDIR", [folder]) => Step::Workdir(folder.clone()),
        _ => {
            return Err(format!(
                "{kind:.20} with {} arguments is not supported; see /openapi.json",
                args.len()
            ));
        }
    };
    if matches!(step, Step::Copy { .. } | Step::Unpack { .. }) != request.files_hash.is_some() {
        return Err("COPY and UNPACK, and no others, need a filesHash".into());
    }
    // A variable's value may be a secret, and the log is not sealed.
    let shown =
        args.iter().step_by(if matches!(step, Step::Env(_) | Step::Arg(_)) { 2 } else { 1 });
    let label = request.label.unwrap_or_else(|| shown.fold(kind, |label, word| label + " " + word));
    let label = label
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .chars()
        .take(MAX_LABEL_CHARS)
        .collect();
    Ok(PlannedStep {
        step,
        upload: request.files_hash.map(String::from),
        force: request.force == Some(true),
        label,
    })
}

pub fn base(request: BaseRequest, layers: Option<Layers>) -> Result<Base, String> {
    let login = match request.from_image_registry {
            None => Login::Anonymous,
            Some(RegistryLogin::Registry { username, password }) => Login::Basic(username, password.0),
            Some(RegistryLogin::Gcp { service_account_json }) => Login::Basic("_json_key".into(), service_account_json.0),
            Some(RegistryLogin::Aws {}) => return Err("AWS keys are not supported; log in as `AWS`, with the password from `aws ecr get-login-password`".into()),
        };
    Ok(match (request.from_image, request.from_template, layers) {
        (Some(image), None, None) => Base::image(image, login),
        (None, Some(name), None) => {
            Base::Template(name.parse().map_err(|error| format!("fromTemplate: {error}"))?)
        }
        (None, None, Some(Layers { hashes, config })) if hashes.len() <= MAX_LAYERS => {
            Base::Layers(hashes.into_iter().map(String::from).collect(), config.unwrap_or_default())
        }
        _ => {
            return Err(format!(
                "give one of fromImage, fromTemplate and fromLayers, of at most {MAX_LAYERS} layers"
            ));
        }
    })
}

pub fn plan(request: StartBuildRequest) -> Result<Plan, String> {
    let StartBuildRequest { from_image, from_image_registry, from_template, .. } = request;
    let base =
        base(BaseRequest { from_image, from_image_registry, from_template }, request.from_layers)?;
    let steps = request.steps.unwrap_or_default();
    if steps.len() > MAX_BUILD_STEPS {
        return Err(format!(
            "a build has at most {MAX_BUILD_STEPS} steps, not {}; join some",
            steps.len()
        ));
    }
    let steps = (1..).zip(steps).map(|(number, step): (u32, _)| {
        planned_step(step).map_err(|why| format!("step {number}: {why}"))
    });
    let as_root = request.dockerfile == Some(true);
    let is_given = |line: &String| !line.trim().is_empty();
    let start = request.start_cmd.filter(|line| is_given(line) || (as_root && line.is_empty()));
    let proxies = request.proxies.map(|it| it.0).unwrap_or_default();
    check_env(&proxies).map_err(|error| format!("proxies: {error}"))?;
    Ok(Plan {
        base,
        steps: steps.collect::<Result<_, _>>()?,
        start,
        ready: request.ready_cmd.filter(is_given),
        instructions: request.instructions,
        proxies,
        force: request.force == Some(true),
        as_root,
    })
}
