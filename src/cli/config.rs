//! The TOML file. Its keys become the flags' defaults, so flags and variables win over it.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use clap::{Command, Parser};
use toml::{Table, Value};

/// Parses the command line, with `serve --config` applied.
pub fn parse<T: Parser>() -> anyhow::Result<T> {
    let mut command = T::command();
    let first_look = command.clone().ignore_errors(true).try_get_matches().ok();
    let file = first_look.as_ref().and_then(|all| all.subcommand_matches("serve"));
    if let Some(file) = file.and_then(|serve| serve.get_one::<PathBuf>("config"))
        && let Some(serve) = command.find_subcommand_mut("serve")
    {
        *serve =
            apply(serve.clone(), file).with_context(|| format!("--config {}", file.display()))?;
    }
    Ok(T::from_arg_matches(&command.get_matches())?)
}

fn apply(mut command: Command, file: &Path) -> anyhow::Result<Command> {
    let text = std::fs::read_to_string(file)?;
    for (key, value) in text.trim_start_matches('\u{feff}').parse::<Table>()? {
        let id = key.replace('-', "_");
        let known =
            command.get_arguments().map(|arg| arg.get_id().as_str()).filter(|id| *id != "config");
        let nearest = known.min_by_key(|known| strsim::levenshtein(known, &id)).unwrap_or_default();
        if nearest != id {
            bail!("{key:?} is not a setting; the nearest is {nearest:?}");
        }
        let values = match value {
            Value::Array(items) => items.into_iter().map(plain).collect(),
            value => vec![plain(value)],
        };
        command = command.mut_arg(id, |arg| arg.default_values(values).required(false));
    }
    Ok(command)
}

fn plain(value: Value) -> String {
    match value {
        Value::String(text) => text,
        other => other.to_string(),
    }
}
