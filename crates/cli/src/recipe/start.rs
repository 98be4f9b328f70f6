//! From a Dockerfile's SHELL, ENTRYPOINT, CMD and HEALTHCHECK to a template's start and ready commands.

use anyhow::Result;
use forkyard_agent_protocol::build::{Instructions, is_init};

/// A command in either of a Dockerfile's forms.
pub enum Form {
    Line(String),
    Words(Vec<String>),
}

/// A command with the shell that was in force where it stood.
struct Bound {
    words: Vec<String>,
    /// The command's text, if it is a line for no shell in particular.
    line: Option<String>,
}

impl Bound {
    fn into_line(self) -> Result<String> {
        self.line.map_or_else(|| quoted(&self.words), Ok)
    }
}

#[derive(Default)]
pub struct Commands {
    pub shell: Option<Vec<String>>,
    inherited_entrypoint: Option<Vec<String>>,
    entrypoint: Option<Bound>,
    command: Option<Bound>,
}

impl Commands {
    pub fn inheriting(base: &Instructions) -> Self {
        let Instructions { shell, entrypoint, .. } = base.clone();
        Self { shell, inherited_entrypoint: entrypoint, ..Self::default() }
    }

    pub fn words(&self, form: Form) -> Vec<String> {
        self.bind(form).words
    }

    pub fn line(&self, form: Form) -> Result<String> {
        self.bind(form).into_line()
    }

    pub fn set_entrypoint(&mut self, form: Form) {
        self.entrypoint = Some(self.bind(form));
    }

    pub fn set_command(&mut self, form: Form) {
        self.command = Some(self.bind(form));
    }

    fn bind(&self, form: Form) -> Bound {
        match (form, self.shell.clone().filter(|it| !it.is_empty())) {
            (Form::Words(words), _) => Bound { words, line: None },
            (Form::Line(line), shell) => {
                let is_plain = shell.is_none() || is_init(&line);
                let mut words = shell.unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]);
                words.push(line.clone());
                Bound { words, line: is_plain.then_some(line) }
            }
        }
    }

    /// What a Dockerfile that starts from this one inherits.
    pub fn instructions(&self) -> Instructions {
        let own = self.entrypoint.as_ref().map(|it| it.words.clone());
        let entrypoint = own.or(self.inherited_entrypoint.clone());
        Instructions { entrypoint, shell: self.shell.clone(), on_build: None }
    }

    /// Returns the start command, or `None` if the file has neither an ENTRYPOINT nor a CMD.
    pub fn start(self) -> Result<Option<String>> {
        let (first, command) = match (self.entrypoint, self.command) {
            (None, None) => return Ok(None),
            (Some(Bound { line: Some(line), .. }), _) => return Ok(Some(line)),
            (Some(entrypoint), command) => (entrypoint.words, command),
            (None, command) => (self.inherited_entrypoint.unwrap_or_default(), command),
        };
        Ok(Some(match command {
            Some(command) if first.is_empty() => command.into_line()?,
            Some(command) => quoted(&[first, command.words].concat())?,
            None => quoted(&first)?,
        }))
    }
}

fn quoted(words: &[String]) -> Result<String> {
    Ok(shlex::try_join(words.iter().map(String::as_str))?)
}
