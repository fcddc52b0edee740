//! The lists by which UCX and libfabric are told what to use: `a,b`, `^a,b` or `all`.

use std::{env, fmt};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Names {
    Only(Vec<String>),
    Except(Vec<String>),
}

impl Names {
    /// A variable that is unset or empty allows all.
    pub fn of_variable(name: &str) -> Self {
        Self::parse(&env::var_os(name).unwrap_or_default().to_string_lossy())
    }

    pub fn parse(text: &str) -> Self {
        let text = text.trim();
        let names = text.trim_start_matches('^').split(',').map(str::trim);
        let names: Vec<_> = names.filter(|name| !name.is_empty()).map(String::from).collect();
        if names.is_empty() || names.iter().any(|name| name == "all") {
            Self::Except(Vec::new())
        } else if text.starts_with('^') {
            Self::Except(names)
        } else {
            Self::Only(names)
        }
    }

    pub fn allows(&self, name: &str) -> bool {
        match self {
            Self::Only(names) => names.iter().any(|entry| is_for(entry, name)),
            Self::Except(names) => !names.iter().any(|entry| is_for(entry, name)),
        }
    }

    pub fn without(self, name: &str) -> Self {
        match self {
            Self::Only(mut names) => {
                names.retain(|entry| !is_for(entry, name));
                Self::Only(names)
            }
            Self::Except(mut names) => {
                if !names.iter().any(|entry| entry == name) {
                    names.push(name.into());
                }
                Self::Except(names)
            }
        }
    }

    /// Those of `candidates` that it allows.
    pub fn among(&self, candidates: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
        candidates.into_iter().map(Into::into).filter(|name| self.allows(name)).collect()
    }
}

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Only(names) => f.write_str(&names.join(",")),
            Self::Except(names) if names.is_empty() => f.write_str("all"),
            Self::Except(names) => write!(f, "^{}", names.join(",")),
        }
    }
}

/// UCX also reads `\tcp` and `tcp:aux` as `tcp`, `mlx5_0` as each of its ports, and `eth[0-3]` as four.
fn is_for(entry: &str, name: &str) -> bool {
    let entry = entry.trim_start_matches('\\').trim_end_matches(":aux");
    let is_in_range = |name: &str| {
        let (before, rest) = entry.split_once('[')?;
        let (range, after) = rest.split_once(']')?;
        let (first, last) = range.split_once('-')?;
        let number: u32 = name.strip_prefix(before)?.strip_suffix(after)?.parse().ok()?;
        Some((first.parse().ok()?..=last.parse().ok()?).contains(&number))
    };
    let device = name.split(':').next().unwrap_or(name);
    [name, device].into_iter().any(|name| entry == name || is_in_range(name) == Some(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_keeps_a_name_that_is_taken_out() {
        for (given, left) in [
            ("", "^tcp"),
            ("all", "^tcp"),
            ("^all", "^tcp"),
            ("rc,all", "^tcp"),
            ("^sm", "^sm,tcp"),
            ("^tcp", "^tcp"),
            ("^tcp:aux", "^tcp:aux,tcp"),
            ("tcp", ""),
            (r" rc, tcp,\tcp,tcp:aux,\tcp:aux,cuda_copy", "rc,cuda_copy"),
        ] {
            assert_eq!(Names::parse(given).without("tcp").to_string(), left, "{given}");
        }
    }

    #[test]
    fn devices_are_narrowed_as_ucx_would_read_the_list() {
        let devices = ["eth0", "eth10", "mlx5_0:1", "mlx5_1:1", "mlx5_1:2"];
        for (given, left) in [
            ("all", "eth0 eth10 mlx5_0:1 mlx5_1:1 mlx5_1:2"),
            ("eth1,mlx5_1", "mlx5_1:1 mlx5_1:2"),
            ("^eth0,mlx5_1:2", "eth10 mlx5_0:1 mlx5_1:1"),
            ("eth[1-12],mlx5_[0-1]:1", "eth10 mlx5_0:1 mlx5_1:1"),
            ("^mlx5_[1-7]", "eth0 eth10 mlx5_0:1"),
        ] {
            assert_eq!(Names::parse(given).among(devices).join(" "), left, "{given}");
        }
    }
}
