//! What the kernel accepts as a program's variables and arguments.

use std::collections::BTreeMap;

/// The limit on one argument, or one `name=value`. The kernel's `MAX_ARG_STRLEN` counts a final NUL
/// too.
const MAX_STRING_BYTES: usize = (128 << 10) - 1;
const MAX_VARIABLE_BYTES: usize = MAX_STRING_BYTES - "=".len();
/// The kernel takes 2 MiB in all. The rest is for the sandbox's variables and the command's own.
const MAX_TEMPLATE_BYTES: usize = 1 << 20;
/// The kernel counts a variable's `=`, its NUL and a pointer to it.
const OVERHEAD_BYTES: usize = 10;
const SHOWN_CHARS: usize = 64;

/// Says why no program could start with this variable.
pub fn check_variable(name: &str, value: &str) -> Result<(), String> {
    let bytes = name.len() + value.len();
    let why = if name.is_empty() || name.contains('=') {
        "cannot name a variable: it is empty or holds '='".to_owned()
    } else if name.contains('\0') || value.contains('\0') {
        "is a variable that holds a NUL character".to_owned()
    } else if bytes > MAX_VARIABLE_BYTES {
        format!("is a variable of {bytes} bytes with its name; Linux takes {MAX_VARIABLE_BYTES}")
    } else {
        return Ok(());
    };
    Err(format!("{:?} {why}", name.chars().take(SHOWN_CHARS).collect::<String>()))
}

/// Says why a template with these variables would keep its sandboxes' commands from starting.
pub fn check_template_variables(variables: &BTreeMap<String, String>) -> Result<(), String> {
    variables.iter().try_for_each(|(name, value)| check_variable(name, value))?;
    match variables.iter().map(|(name, value)| name.len() + value.len() + OVERHEAD_BYTES).sum() {
        ..=MAX_TEMPLATE_BYTES => Ok(()),
        bytes => {
            Err(format!("the variables take {bytes} bytes; the limit is {MAX_TEMPLATE_BYTES}"))
        }
    }
}

pub fn check_argument(argument: &str) -> Result<(), String> {
    match argument.len() {
        ..=MAX_STRING_BYTES => Ok(()),
        bytes => Err(format!(
            "the command, or one of its arguments, has {bytes} bytes, and Linux takes \
             {MAX_STRING_BYTES}; upload it as a file"
        )),
    }
}

#[test]
fn a_template_is_refused_for_one_variable_or_for_their_sum() {
    let check = |count: usize, value: String| {
        check_template_variables(&(0..count).map(|n| (n.to_string(), value.clone())).collect())
    };
    assert_eq!(check(7, "x".repeat(131_069)), Ok(()));
    for (count, value, words) in [
        (1, "x".repeat(131_070), "\"0\" is a variable of 131071 bytes"),
        (1, "a\0b".into(), "NUL"),
        (8, "x".repeat(131_069), "the limit is 1048576"),
        (80_000, String::new(), "the limit is 1048576"),
    ] {
        assert!(check(count, value).unwrap_err().contains(words), "{words}");
    }
}

#[test]
fn the_limits_are_the_kernels() {
    for length in MAX_VARIABLE_BYTES - 2..=MAX_STRING_BYTES + 1 {
        let text = "x".repeat(length);
        let program = || std::process::Command::new("true");
        assert_eq!(check_variable("A", &text).is_ok(), program().env("A", &text).status().is_ok());
        assert_eq!(check_argument(&text).is_ok(), program().arg(&text).status().is_ok());
    }
}
