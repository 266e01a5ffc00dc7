//! Picks our flags out of a host's command line.

use super::parse::look_up;
use super::{Policy, PolicyError};
use std::ffi::{OsStr, OsString};
use std::str::FromStr;

/// The flags whose value may be the next word.
const TAKE_NEXT_WORD: [&str; 3] = ["--preset", "--fill", "--for"];

/// A host's own flags, where they could be taken for ours. Each is named without its `=value`,
/// and `-O` stands for every level.
///
/// ```
/// use codealign_core::{HostFlags, OptLevel, Policy};
///
/// let host = HostFlags { own: &["--strict", "-g"], shared: &["-O"], with_value: &["--name"] };
/// let line = ["-O0", "--strict", "--name", "-ffit-loops", "--preset=gcc"];
/// let (policy, rest) = Policy::from_args_beside(line, host)?;
/// assert_eq!(policy, "-O0 --preset=gcc".parse()?);
/// assert_eq!(rest, ["-O0", "--strict", "--name", "-ffit-loops"]);
/// # Ok::<(), codealign_core::PolicyError>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct HostFlags<'a> {
    /// Left to the host, and not read.
    pub own: &'a [&'a str],
    /// Read, and left to the host too.
    pub shared: &'a [&'a str],
    /// Left to the host with the word after them, whatever that is. `-o` always is.
    pub with_value: &'a [&'a str],
}

impl Policy {
    /// Our flags, for a host's `--help`.
    pub const HELP: &str = include_str!("help.txt");

    /// Picks our flags out of a command line, and returns the other arguments in order.
    /// Nothing after `--` is taken.
    pub fn from_args<A: AsRef<OsStr>>(
        args: impl IntoIterator<Item = A>,
    ) -> Result<(Self, Vec<A>), PolicyError> {
        Self::from_args_beside(args, HostFlags::default())
    }

    /// The same, for a host that has flags which look like ours.
    pub fn from_args_beside<A: AsRef<OsStr>>(
        args: impl IntoIterator<Item = A>,
        host: HostFlags,
    ) -> Result<(Self, Vec<A>), PolicyError> {
        let mut policy = Self::default();
        let rest = policy.take(args, host)?;
        Ok((policy, rest))
    }

    /// Like [`from_args`](Self::from_args), on top of the flags already set.
    #[doc(hidden)]
    pub fn take_flags<A: AsRef<OsStr>>(
        &mut self,
        args: impl IntoIterator<Item = A>,
    ) -> Result<Vec<A>, PolicyError> {
        self.take(args, HostFlags::default())
    }

    fn take<A: AsRef<OsStr>>(
        &mut self,
        args: impl IntoIterator<Item = A>,
        host: HostFlags,
    ) -> Result<Vec<A>, PolicyError> {
        let mut args = args.into_iter().peekable();
        let mut rest = Vec::new();
        // An earlier call's last `--for` does not reach these flags.
        let earlier_overrides = self.overrides.len();
        while let Some(arg) = args.next() {
            let word = arg.as_ref().to_str().unwrap_or_default();
            let name = match word {
                "-O0" | "-O1" | "-O2" | "-O3" | "-Os" => "-O",
                _ => word.split('=').next().unwrap_or(word),
            };
            let is_among = |names: &[&str]| names.contains(&name) || names.contains(&word);
            let next = args.peek().and_then(|next| next.as_ref().to_str());
            let taken = match (word, next) {
                ("--", _) => {
                    rest.extend([arg].into_iter().chain(args));
                    break;
                }
                _ if word == "-o" || host.with_value.contains(&word) => {
                    rest.extend([arg].into_iter().chain(args.next()));
                    continue;
                }
                _ if is_among(host.own) => false,
                ("-mllvm", next) => next.is_some_and(|next| look_up(next).is_some()),
                (_, Some(next)) if TAKE_NEXT_WORD.contains(&word) => {
                    self.set(&OsString::from(format!("{word}={next}")), earlier_overrides)?;
                    let value = args.next();
                    if is_among(host.shared) {
                        rest.extend([arg].into_iter().chain(value));
                    }
                    continue;
                }
                _ => self.set(
                    word.strip_prefix("-mllvm=").map_or(arg.as_ref(), OsStr::new),
                    earlier_overrides,
                )?,
            };
            if !taken || is_among(host.shared) {
                rest.push(arg);
            }
        }
        Ok(rest)
    }
}

impl FromStr for Policy {
    type Err = PolicyError;

    /// Parses flags that are separated and quoted as in a shell. Any other word is an error.
    fn from_str(flags: &str) -> Result<Self, PolicyError> {
        let unclosed =
            || PolicyError::Invalid { flag: flags.into(), problem: "has an unclosed quote".into() };
        let (policy, rest) = Self::from_args(shlex::split(flags).ok_or_else(unclosed)?)?;
        match rest.iter().find(|&word| word != "-mllvm").or(rest.first()) {
            Some(word) => Err(PolicyError::unknown(word)),
            None => Ok(policy),
        }
    }
}
