//! GCC's `n:m:n2:m2` values, read as GCC 12 reads them.

use crate::arch::Arch;
use crate::boundary::Boundary;
use crate::request::{Request, Setting};
use std::str::FromStr;

/// The fields `n:m:n2:m2`, in bytes. Zero is a field left out; an `n` of 1 is "off".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct GccAlignment(pub [u32; 4]);

impl GccAlignment {
    pub const OFF: Self = Self::plain(1);

    pub const fn plain(bytes: u32) -> Self {
        Self([bytes, 0, 0, 0])
    }

    pub fn is_target_default(self) -> bool {
        self.0[0] == 0
    }

    /// The `.p2align` directives that GCC writes for this value.
    pub fn requests(self, arch: Arch, setting: Setting) -> Vec<Request> {
        let [n, m, n2, m2] = self.0;
        let Some(first) = directive(arch, n, m) else { return Vec::new() };
        let adds_eight = arch.target().peer_defaults.gcc_adds_eight
            && match setting {
                Setting::Jumps | Setting::Loops => true,
                _ => first.boundary.bytes() > 8 && first.max_skip.is_some_and(|most| most >= 7),
            };
        let second = directive(arch, n2, m2)
            .or_else(|| if adds_eight { directive(arch, 8, 0) } else { None });
        let adds_something =
            |second: &Request| first.max_skip.is_some() || second.boundary > first.boundary;
        [first].into_iter().chain(second.filter(adds_something)).collect()
    }
}

fn directive(arch: Arch, n: u32, m: u32) -> Option<Request> {
    let boundary = Boundary::covering(n);
    let m = if m == 0 { n } else { m };
    let max_skip =
        (m > 1 && m < boundary.bytes() && arch.target().peer_defaults.has_max_skip).then(|| m - 1);
    (n > 1).then_some(Request { max_skip, ..Request::new(boundary) })
}

impl FromStr for GccAlignment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut fields = [0; 4];
        for (index, field) in text.split(':').enumerate() {
            let slot = fields.get_mut(index).ok_or("has more than the four fields n:m:n2:m2")?;
            *slot =
                field.parse().map_err(|_| "is not n[:m[:n2[:m2]]], in bytes, such as 16:11:8")?;
        }
        if fields[0].max(fields[2]) > Boundary::MAX.bytes() {
            return Err(format!("is not between 0 and {} bytes", Boundary::MAX));
        }
        Ok(Self(fields))
    }
}
