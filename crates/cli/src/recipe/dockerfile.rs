//! A Dockerfile of one stage. What cannot be done as Docker would is refused, with its line.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use forkyard_agent_protocol::build::{ImageConfig, Instructions};
use forkyard_agent_protocol::variables::expand;
use forkyard_api_types::{BuildStep, UploadHash};
use parse_dockerfile::{Command, Flag, HealthcheckArguments, Instruction, Source, UnescapedString};

use super::context::{Context, read_text};
use super::predefined::{self, PLATFORM};
use super::start::{Commands, Form};
use super::words::{joined, literal, words};
use super::{Recipe, Upload};

type Pairs = Vec<(String, String)>;

/// `describe` is told what FROM names, and gives the configuration that the file inherits.
pub fn from_dockerfile(
    context: &Context,
    file: &Path,
    arguments: &[(String, String)],
    describe: &mut dyn FnMut(&str) -> Result<ImageConfig>,
) -> Result<Recipe> {
    let text = read_text(file).with_context(|| format!("cannot read {}", file.display()))?;
    let text = with_empty_lists_filled(text);
    let at = |line: usize| format!("{}, line {line}", file.display());
    let parsed = parse_dockerfile::parse(&text)
        .map_err(|error| anyhow!("{error}").context(at(error.line().max(1))))?;
    let stage = parsed.stages().next().and_then(|stage| stage.from.as_.as_ref());
    let stage = stage.map(|(_, name)| name.value.to_lowercase());
    let given = arguments.iter().cloned().collect();
    let mut reader = Reader {
        context,
        describe,
        escape: parsed.parser_directives.escape.as_ref().map_or('\\', |it| it.value.value),
        global: predefined::global_arguments(stage.as_deref(), &given),
        recipe: Recipe { proxies: predefined::proxies(&given), ..Recipe::default() },
        given,
        known: None,
        inherited: Instructions::default(),
        commands: Commands::default(),
        check: None,
        label: String::new(),
    };
    for instruction in &parsed.instructions {
        let start = start_of(instruction);
        let line = text[..start].matches('\n').count() + 1;
        reader.label = format!("line {line}: {}", text[start..].lines().next().unwrap_or_default());
        reader.read(instruction).with_context(|| at(line))?;
    }
    let Reader { commands, check, inherited, recipe, .. } = reader;
    Ok(Recipe {
        instructions: Some(commands.instructions()).filter(|it| *it != inherited),
        ready: check.map(|check| commands.line(check)).transpose()?,
        start: commands.start()?,
        ..recipe
    })
}

/// The parser refuses `ENTRYPOINT []` and `CMD []`, so each becomes `[""]`, which means the same.
fn with_empty_lists_filled(mut text: String) -> String {
    while let Some(refused) = parse_dockerfile::parse(&text).err().map(|error| error.line()) {
        let mut lines: Vec<_> = text.split('\n').map(str::to_owned).collect();
        let is_empty_list = |line: &&mut String| {
            let bare: String = line.split_whitespace().collect();
            ["ENTRYPOINT[]", "CMD[]"].iter().any(|it| it.eq_ignore_ascii_case(&bare))
        };
        let Some(line) = lines.get_mut(refused.saturating_sub(1)).filter(is_empty_list) else {
            break;
        };
        *line = line.replace('[', "[\"\"");
        text = lines.join("\n");
    }
    text
}

fn start_of(instruction: &Instruction) -> usize {
    use Instruction::*;
    let keyword = match instruction {
        Add(it) => &it.add,
        Arg(it) => &it.arg,
        Cmd(it) => &it.cmd,
        Copy(it) => &it.copy,
        Entrypoint(it) => &it.entrypoint,
        Env(it) => &it.env,
        Expose(it) => &it.expose,
        From(it) => &it.from,
        Healthcheck(it) => &it.healthcheck,
        Label(it) => &it.label,
        Maintainer(it) => &it.maintainer,
        Onbuild(it) => &it.onbuild,
        Run(it) => &it.run,
        Shell(it) => &it.shell,
        Stopsignal(it) => &it.stopsignal,
        User(it) => &it.user,
        Volume(it) => &it.volume,
        Workdir(it) => &it.workdir,
        _ => return 0,
    };
    keyword.span.start
}

fn texts(words: &[UnescapedString]) -> Vec<String> {
    words.iter().map(|word| word.value.to_string()).collect()
}

struct Reader<'a> {
    context: &'a Context,
    describe: &'a mut dyn FnMut(&str) -> Result<ImageConfig>,
    escape: char,
    /// The arguments that the command line gives.
    given: BTreeMap<String, String>,
    /// The arguments before FROM.
    global: BTreeMap<String, String>,
    /// The variables that the file inherits or has set. This is `None` until FROM is read.
    known: Option<BTreeMap<String, String>>,
    inherited: Instructions,
    commands: Commands,
    check: Option<Form>,
    label: String,
    recipe: Recipe,
}

impl Reader<'_> {
    fn read(&mut self, instruction: &Instruction) -> Result<()> {
        use Instruction::*;
        match instruction {
            From(from) => {
                ensure!(
                    self.known.is_none(),
                    "a second FROM is not supported; build the stages with Docker, and use --archive"
                );
                for (name, value) in self.flags(&from.options, &["platform"])? {
                    ensure!(
                        self.expand(&value)? == PLATFORM,
                        "--{name}={value} is not supported; guests are {PLATFORM}"
                    );
                }
                let name = self.expand(&self.word(&from.image.value)?)?;
                let base = (self.describe)(&name)?;
                self.inherit(base)?;
            }
            Arg(arg) => self.arguments(&arg.arguments.value)?,
            Env(env) => {
                let pairs = self.variables(&env.arguments.value)?;
                self.set("ENV", pairs)?;
            }
            Run(run) => {
                // A cache mount only saves time, so it can be ignored.
                let flags = self.flags(&run.options, &["mount"])?;
                ensure!(
                    flags.iter().all(|(_, mount)| mount.split(',').any(|it| it == "type=cache")),
                    "RUN --mount is supported only with type=cache, which is ignored"
                );
                let form = match (self.form(&run.arguments)?, &run.here_docs[..]) {
                    (form @ Form::Words(_), _) | (form, []) => form,
                    (Form::Line(line), [script])
                        if line.is_empty() && !script.value.starts_with("#!") =>
                    {
                        Form::Line(script.value.to_string())
                    }
                    _ => {
                        bail!("a here-document is supported only as all of a RUN, with no #! line")
                    }
                };
                self.push("EXEC", self.commands.words(form), None);
            }
            Copy(copy) => self.copy(&copy.options, &copy.src, &copy.dest.value, false)?,
            Add(add) => self.copy(&add.options, &add.src, &add.dest.value, true)?,
            User(user) => self.push("USER", vec![self.word(&user.arguments.value)?], None),
            Workdir(workdir) => {
                self.push("WORKDIR", vec![self.word(&workdir.arguments.value)?], None)
            }
            Shell(shell) => self.commands.shell = Some(texts(&shell.arguments)),
            Cmd(cmd) => self.commands.set_command(self.form(&cmd.arguments)?),
            Entrypoint(entrypoint) => {
                self.commands.set_entrypoint(self.form(&entrypoint.arguments)?)
            }
            Healthcheck(check) => {
                self.check = match &check.arguments {
                    HealthcheckArguments::Cmd { arguments, .. } => Some(self.form(arguments)?),
                    _ => None,
                };
            }
            // Every port has a preview URL, and the whole disk is kept.
            Expose(_) | Label(_) | Maintainer(_) | Stopsignal(_) | Volume(_) => {}
            _ => bail!(
                "ONBUILD is not supported; put its instruction in the Dockerfile that needs it"
            ),
        }
        Ok(())
    }

    fn inherit(&mut self, base: ImageConfig) -> Result<()> {
        let variables = base.env.iter().flatten().filter_map(|it| it.split_once('='));
        self.known =
            Some(variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect());
        self.commands = Commands::inheriting(&base.instructions);
        // The file's own escape character does not apply to the image's ONBUILD triggers.
        let escape = std::mem::replace(&mut self.escape, '\\');
        for trigger in base.instructions.on_build.iter().flatten() {
            self.label = format!("ONBUILD: {}", trigger.lines().next().unwrap_or_default());
            self.read_trigger(trigger)
                .with_context(|| format!("in its image's ONBUILD {trigger:.80}"))?;
        }
        self.escape = escape;
        self.inherited = base.instructions;
        Ok(())
    }

    fn read_trigger(&mut self, trigger: &str) -> Result<()> {
        let text = with_empty_lists_filled(format!("FROM scratch\n{trigger}\n"));
        let parsed = parse_dockerfile::parse(&text).map_err(|error| anyhow!("{error}"))?;
        let [_, instruction] = &parsed.instructions[..] else { bail!("it is not one instruction") };
        self.read(instruction)
    }

    fn form(&self, command: &Command) -> Result<Form> {
        match command {
            Command::Exec(words) => match texts(&words.value) {
                words if words == [""] => Ok(Form::Words(Vec::new())),
                words => Ok(Form::Words(words)),
            },
            Command::Shell(line) => Ok(Form::Line(joined(line.value, self.escape))),
            _ => bail!("this form of command is not supported"),
        }
    }

    /// Reads an ARG line. Unlike in ENV, each value sees those before it on its line.
    fn arguments(&mut self, text: &str) -> Result<()> {
        for word in words(text, self.escape, true)? {
            let (name, default) = word
                .split_once('=')
                .map_or((word.as_str(), None), |(name, value)| (name, Some(value.to_owned())));
            let inherited = || self.global.get(name).map(|it| literal(it));
            let value = self.given.get(name).map(|it| literal(it)).or(default).or_else(inherited);
            self.set("ARG", value.map(|value| (name.to_owned(), value)).into_iter().collect())?;
        }
        Ok(())
    }

    fn variables(&self, text: &str) -> Result<Pairs> {
        let (first, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        if !first.contains('=') {
            ensure!(!rest.trim().is_empty(), "ENV {first} has no value");
            return Ok(vec![(first.to_owned(), self.word(rest)?)]);
        }
        let pair = |word: String| {
            let pair = word.split_once('=').filter(|(name, _)| !name.is_empty());
            pair.map(|(name, value)| (name.to_owned(), value.to_owned()))
                .context("expected NAME=value; quote a value that has blanks")
        };
        words(text, self.escape, true)?.into_iter().map(pair).collect()
    }

    fn set(&mut self, kind: &'static str, pairs: Pairs) -> Result<()> {
        let expanded: Pairs = pairs
            .iter()
            .map(|(name, value)| Ok((name.clone(), self.expand(value)?)))
            .collect::<Result<_>>()?;
        self.known.as_mut().unwrap_or(&mut self.global).extend(expanded);
        if self.known.is_some() && !pairs.is_empty() {
            // A value may be a secret, and the log is not sealed.
            let names: Vec<_> = pairs.iter().map(|(name, _)| name.as_str()).collect();
            self.label = format!(
                "{}: {kind} {}",
                self.label.split(':').next().unwrap_or_default(),
                names.join(" ")
            );
            self.push(
                kind,
                pairs.into_iter().flat_map(|(name, value)| [name, value]).collect(),
                None,
            );
        }
        Ok(())
    }

    fn copy(
        &mut self,
        flags: &[Flag],
        sources: &[Source],
        destination: &str,
        unpacks: bool,
    ) -> Result<()> {
        let flags: BTreeMap<_, _> =
            self.flags(flags, &["chmod", "chown", "link"])?.into_iter().collect();
        let [owner, mode] =
            ["chown", "chmod"].map(|name| flags.get(name).cloned().unwrap_or_default());
        let mode = self.expand(&mode)?;
        let destination = self.word(destination)?;
        ensure!(
            mode.len() <= 4 && mode.chars().all(|c| c.is_digit(8)),
            "--chmod={mode} is not supported; give a mode in octal"
        );
        // Several sources go into a folder, whether or not it is written as one.
        let destination = if sources.len() > 1 { destination + "/" } else { destination };
        for source in sources {
            let Source::Path(source) = source else {
                bail!("a here-document is not supported here; copy a file")
            };
            let source = self.expand(&self.word(&source.value)?)?;
            ensure!(
                !source.contains("://") && !source.starts_with("git@"),
                "a URL is not supported; fetch it with RUN"
            );
            let matches = self.context.matches(&source)?;
            let archives: Vec<_> = matches
                .iter()
                .map(|name| if unpacks { self.context.archive(name) } else { Ok(None) })
                .collect::<Result<_>>()?;
            // A pattern that matches one file may give it a new name.
            let is_one = matches.len() == 1 && !source.contains("**");
            let parts = match is_one || archives.iter().any(Option::is_some) {
                true => matches.into_iter().zip(archives).collect(),
                false => vec![(source, None)],
            };
            let folder = if parts.len() > 1 { "/" } else { "" };
            for (source, archive) in parts {
                let destination = format!("{destination}{folder}");
                match archive {
                    Some(archive) => {
                        let owner = Some(owner.clone()).filter(|it| !it.is_empty());
                        self.push(
                            "UNPACK",
                            [destination].into_iter().chain(owner).collect(),
                            Some(archive),
                        )
                    }
                    None => {
                        let files = self.context.pack(&source)?;
                        self.push(
                            "COPY",
                            vec![source, destination, owner.clone(), mode.clone()],
                            Some(files),
                        );
                    }
                }
            }
        }
        Ok(())
    }

    fn flags(&self, flags: &[Flag], supported: &[&str]) -> Result<Pairs> {
        let read = |flag: &Flag| {
            let name = flag.name.value.to_string();
            ensure!(supported.contains(&name.as_str()), "--{name} is not supported");
            Ok((name, self.word(flag.value.as_ref().map_or("", |it| &it.value))?))
        };
        flags.iter().map(read).collect()
    }

    fn word(&self, text: &str) -> Result<String> {
        Ok(words(text, self.escape, false)?.concat())
    }

    fn expand(&self, text: &str) -> Result<String> {
        Ok(expand(text, &|name| self.known.as_ref().unwrap_or(&self.global).get(name).cloned())?)
    }

    fn push(&mut self, r#type: &'static str, args: Vec<String>, upload: Option<Upload>) {
        let files_hash = upload.as_ref().map(|it| UploadHash(it.hash.clone()));
        self.recipe.steps.push(BuildStep {
            r#type: r#type.into(),
            args: Some(args),
            files_hash,
            label: Some(self.label.clone()),
            ..BuildStep::default()
        });
        self.recipe.uploads.extend(upload);
    }
}

#[cfg(test)]
mod tests;
