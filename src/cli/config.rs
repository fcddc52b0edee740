//! Flags, `KVFERRY_*` variables and the TOML file.
//!
//! A setting is a flag that has a variable. The file's values, then the variables', become the
//! flags' defaults, so all three go through one parser and the later one wins.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command, Parser, parser::ValueSource};
use ipnet::IpNet;
use toml::{Spanned, Value};

use super::output;
use crate::{handoff::Address, values::Permissions};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Parses the command line. Like `--help`, `--print-config` prints and exits.
///
/// It also returns the flags that would give a sidecar the command's settings, less `except`.
pub fn parse<T: Parser>(except: &[&str]) -> anyhow::Result<(T, Vec<OsString>)> {
    let mut command = T::command();
    let flags_only = |sub: Command| sub.mut_args(|arg| arg.env(None));
    let first_look = command.clone().mut_subcommands(flags_only).ignore_errors(true);
    let first_look = first_look.try_get_matches().unwrap_or_default();
    let serve = command.find_subcommand("serve").cloned().unwrap_or_default();
    if let Some((name, flags)) = first_look.subcommand()
        && let Some(sub) = command.find_subcommand_mut(name)
    {
        *sub = with_defaults(sub.clone(), flags, &serve)?;
    }
    let matches = command.get_matches();
    let mut flags = Vec::new();
    if let Some(("serve" | "run", given)) = matches.subcommand() {
        if given.get_flag("print_config") {
            output::print(settings(&serve).filter_map(|arg| show(arg, given)).collect::<String>())?;
            std::process::exit(0);
        }
        for arg in settings(&serve).filter(|arg| !except.contains(&arg.get_id().as_str())) {
            for value in given.get_raw(arg.get_id().as_str()).into_iter().flatten() {
                let mut flag = OsString::from(format!("--{}=", arg.get_long().unwrap_or_default()));
                flag.push(value);
                flags.push(flag);
            }
        }
    }
    Ok((T::from_arg_matches(&matches)?, flags))
}

fn settings(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|arg| arg.get_env().is_some() && arg.get_id() != "config")
}

fn with_defaults(mut sub: Command, flags: &ArgMatches, serve: &Command) -> anyhow::Result<Command> {
    let mut defaults = BTreeMap::new();
    if let Some(arg) = sub.get_arguments().find(|arg| arg.get_id() == "config") {
        let flag = flags.get_one::<PathBuf>("config").cloned();
        if let Some(file) = flag.or_else(|| variable(arg).map(PathBuf::from)) {
            defaults = read(&file, serve).with_context(|| file.display().to_string())?;
        }
    }
    for arg in sub.clone().get_arguments() {
        let (id, Some(name)) = (arg.get_id().as_str(), arg.get_env()) else { continue };
        let mut values = defaults.remove(id);
        if let Some(value) = variable(arg)
            && flags.value_source(id) != Some(ValueSource::CommandLine)
        {
            check(arg, &value).with_context(|| name.display().to_string())?;
            values = Some(vec![value]);
        }
        sub = sub.mut_arg(id, |arg| match values {
            Some(values) => arg.env(None).default_values(values).required(false),
            None => arg.env(None),
        });
    }
    Ok(sub)
}

/// An empty variable is an unset one. Files of variables leave quotes and line ends in values.
fn variable(arg: &Arg) -> Option<String> {
    let value = env::var_os(arg.get_env()?)?.to_string_lossy().trim().to_owned();
    let unquoted = ['"', '\''].iter().find_map(|q| value.strip_prefix(*q)?.strip_suffix(*q));
    Some(unquoted.unwrap_or(&value).to_owned()).filter(|value| !value.is_empty())
}

/// Parses a value as its flag would.
fn check(arg: &Arg, value: &str) -> anyhow::Result<()> {
    let alone = Command::new("").no_binary_name(true).disable_help_flag(true).arg(arg.clone());
    let flag = format!("--{}={value}", arg.get_long().unwrap_or_default());
    alone.try_get_matches_from([flag]).map(drop).map_err(|error| {
        let message = error.to_string();
        let words: Vec<_> = message.trim_start_matches("error:").split_whitespace().collect();
        anyhow!(words.join(" "))
    })
}

/// The file's values, by setting.
fn read(file: &Path, serve: &Command) -> anyhow::Result<BTreeMap<String, Vec<String>>> {
    let mut bytes = Vec::new();
    File::open(file).context("cannot open it")?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is over 1 MiB, so it is not a config file");
    // A byte-order mark overrides UTF-8.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let mut text = text.replace("\r\n", "\n").replace('\r', "\n");
    let parse = |text: &str| toml::from_str::<BTreeMap<Spanned<String>, Spanned<Value>>>(text);
    if parse(&text).is_err() {
        // What a paste from a web page or a word processor leaves behind.
        text = text.replace(['\u{a0}', '\u{202f}'], " ").replace(['“', '”', '„'], "\"");
        text = text.replace(['‘', '’'], "'");
    }
    let table = parse(&text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let line = text.lines().nth(before.matches('\n').count()).unwrap_or_default();
        let is_plain = line.chars().take_while(|found| *found != '#').all(|found| found.is_ascii());
        let advice = match text.contains('\0') || !is_plain {
            true => "type that line again, since it may have an invisible character, or save the file as UTF-8",
            false => "write one setting a line, with its value in quotes: lease_ttl = \"30s\"",
        };
        anyhow!("{error}{advice}")
    })?;
    let mut found = BTreeMap::new();
    for (key, value) in table {
        let line = || format!("line {}", text[..key.span().start].matches('\n').count() + 1);
        let source = text.get(value.span()).unwrap_or_default();
        let (id, values) =
            entry(serve, key.get_ref(), value.get_ref(), source).with_context(line)?;
        ensure!(found.insert(id.clone(), values).is_none(), "{id} is set twice; keep one");
    }
    Ok(found)
}

fn entry(
    serve: &Command,
    key: &str,
    value: &Value,
    source: &str,
) -> anyhow::Result<(String, Vec<String>)> {
    ensure!(!value.is_table(), "the file has no sections; remove the line [{key}]");
    let bare = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
    let wanted = bare(key);
    let wanted = wanted.strip_prefix("kvferry").unwrap_or(&wanted);
    let likeness = |arg: &Arg| strsim::jaro_winkler(&bare(arg.get_id().as_str()), wanted);
    let nearest = settings(serve).max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let arg = nearest.context("there are no settings")?;
    let id = arg.get_id().as_str();
    ensure!(bare(id) == wanted, "{key:?} is not a setting; the nearest is {id:?}");
    let plain =
        |value: &Value| value.as_str().map_or_else(|| value.to_string(), |s| s.trim().into());
    let values = match value {
        Value::Array(items) if matches!(arg.get_action(), ArgAction::Append) => {
            ensure!(!items.is_empty(), "{id} is empty; remove it to get the default");
            items.iter().map(plain).collect()
        }
        Value::Array(_) => bail!("{id} takes one value, not a list"),
        // As it was typed, so that 0o660 stays octal.
        Value::Integer(_) => vec![source.into()],
        value => vec![plain(value)],
    };
    for value in &values {
        ensure!(!value.contains('\u{fffd}'), "{id} is not readable; save the file as UTF-8");
        check(arg, value).context(id.to_owned())?;
    }
    Ok((id.into(), values))
}

/// A setting's line of TOML, in one spelling however it was given.
fn show(arg: &Arg, given: &ArgMatches) -> Option<String> {
    fn each<T: Clone + Send + Sync + 'static>(
        (given, id): (&ArgMatches, &str),
        show: impl Fn(&T) -> String,
    ) -> Option<Vec<String>> {
        Some(given.try_get_many::<T>(id).ok()??.map(show).collect())
    }
    let id = arg.get_id().as_str();
    let at = (given, id);
    if let Ok(Some(is_on)) = given.try_get_one::<bool>(id) {
        return Some(format!("{id} = {is_on}\n"));
    }
    let raw = given.get_raw(id)?.map(|raw| match arg.is_ignore_case_set() {
        true => raw.to_string_lossy().to_lowercase(),
        false => raw.to_string_lossy().into(),
    });
    let mut values = each(at, |time: &Duration| humantime::format_duration(*time).to_string())
        .or_else(|| each(at, u64::to_string))
        .or_else(|| each(at, |mode: &Permissions| format!("{:o}", mode.0)))
        .or_else(|| each(at, IpNet::to_string))
        .or_else(|| each(at, Address::to_string))
        .or_else(|| each(at, String::clone))
        .unwrap_or_else(|| raw.collect());
    let value = match arg.get_action() {
        // One address is printed as a string, which is what programs that read this expect.
        ArgAction::Append if values.len() > 1 || id == "peer_allow" => Value::from(values),
        _ => Value::from(values.pop()?),
    };
    Some(format!("{id} = {value}\n"))
}

/// Warns of each variable that looks like a slip for one of `command`'s.
///
/// Others are left alone: Kubernetes sets `KVFERRY_PORT` and more for a service of that name.
pub fn warn_of_stray_variables(command: &Command) {
    let known: Vec<_> = command.get_arguments().filter_map(|a| a.get_env()?.to_str()).collect();
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let slips = |known: &&&str| strsim::damerau_levenshtein(known, &name.to_uppercase());
        if let Some(nearest) = known.iter().min_by_key(slips)
            && slips(&nearest) <= 2
            && **nearest != name
        {
            tracing::warn!("{name:?} is not a setting; the nearest is {nearest}");
        }
    }
}
