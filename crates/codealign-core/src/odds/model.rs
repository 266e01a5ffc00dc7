//! The learnt model: a list of rules, each of which adds points to a way that it fits.
//!
//! The difference between the points of a branch's two ways is the log of their odds, in hundredths.
//! So turning a branch round never changes the answer.

use super::vocabulary::{FEATURES, Facts};
use std::fmt;
use std::sync::LazyLock;

/// The most rules in a model.
pub const MOST_RULES: usize = 256;
/// No branch is taken to be surer than this.
const SUREST: f32 = 0.97;

/// One line of a model's table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// What it adds.
    pub points: i16,
    /// The index of a feature, and a bit for each value that it may have. All must hold.
    pub conditions: Vec<(usize, u16)>,
}

/// The rules lie in this many lanes of 16 bits, so that vector instructions can work on them all.
const LANES: usize = MOST_RULES / 16;

/// A bit for each rule.
type RuleSet = [i16; LANES];

/// Rules, arranged so that all are tried at once.
#[derive(Debug)]
pub struct Model {
    /// For each value of each feature, the rules that allow it.
    allowing: [[RuleSet; 16]; FEATURES.len()],
    /// By bit, from the highest down, and then by lane.
    points: [[i16; LANES]; 16],
}

/// The model that `codealign-train` wrote.
pub static BUILT_IN: LazyLock<Model> = LazyLock::new(|| {
    let lines = include_str!("model.txt").lines().filter(|line| !line.starts_with('#'));
    let rules = lines.map(Rule::parse).collect::<Option<Vec<_>>>();
    Model::new(&rules.expect("the table names only features and values that exist"))
});

impl Model {
    /// Panics on more than [`MOST_RULES`].
    pub fn new(rules: &[Rule]) -> Self {
        let mut model =
            Self { allowing: [[[-1; LANES]; 16]; FEATURES.len()], points: [[0; LANES]; 16] };
        for (index, rule) in rules.iter().enumerate() {
            let lane = index / 16;
            let bit = index % 16;
            model.points[15 - bit][lane] = rule.points;
            for &(feature, allowed) in &rule.conditions {
                for value in (0..16).filter(|value| allowed >> value & 1 == 0) {
                    model.allowing[feature][value][lane] &= !(1 << bit);
                }
            }
        }
        model
    }

    /// The probability of the first of a branch's two ways.
    pub fn probability(&self, [first, second]: &[Facts; 2]) -> f32 {
        let lead = (self.points_of(first) - self.points_of(second)) as f32;
        (1.0 / (1.0 + (-lead / 100.0).exp())).clamp(1.0 - SUREST, SUREST)
    }

    #[inline]
    fn points_of(&self, facts: &Facts) -> i32 {
        let mut fitting = [-1i16; LANES];
        let mut sums = [0i16; LANES];
        for (sets, &value) in self.allowing.iter().zip(facts) {
            let allowed = &sets[usize::from(value & 15)];
            fitting = std::array::from_fn(|lane| fitting[lane] & allowed[lane]);
        }
        for points in &self.points {
            sums = std::array::from_fn(|lane| {
                sums[lane].wrapping_add(fitting[lane] >> 15 & points[lane])
            });
            fitting = fitting.map(|bits| bits << 1);
        }
        sums.into_iter().map(i32::from).sum()
    }
}

impl Rule {
    /// Reads what `Display` writes.
    pub fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        let points = words.next()?.parse().ok()?;
        let condition = |word: &str| {
            let (name, values) = word.split_once(['=', '<', '>'])?;
            let (name, is_negated) =
                name.strip_suffix('!').map_or((name, false), |name| (name, true));
            let feature = FEATURES.iter().position(|feature| feature.name == name)?;
            let bit =
                |value| Some(1u16 << FEATURES[feature].values.iter().position(|&it| it == value)?);
            let allowed = match word.as_bytes()[word.len() - values.len() - 1] {
                b'<' => bit(values)? - 1,
                b'>' => !(bit(values.strip_prefix('=')?)? - 1),
                _ => values.split(',').map(bit).sum::<Option<u16>>()?,
            };
            Some((feature, if is_negated { !allowed } else { allowed } & all_values(feature)))
        };
        Some(Self { points, conditions: words.map(condition).collect::<Option<_>>()? })
    }
}

/// A bit for each value of a feature.
pub fn all_values(feature: usize) -> u16 {
    (1 << FEATURES[feature].values.len()) - 1
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:+4} ", self.points)?;
        self.conditions.iter().try_for_each(|&(index, allowed)| {
            let feature = FEATURES[index];
            let others = !allowed & all_values(index);
            let list = |bits: u16| {
                let named = (0..).zip(feature.values).filter(|(bit, _)| bits >> bit & 1 == 1);
                named.map(|(_, &name)| name).collect::<Vec<_>>().join(",")
            };
            let name = feature.name;
            let is_low_run = |bits: u16| feature.is_ordered && (bits + 1).is_power_of_two();
            if is_low_run(allowed) {
                write!(f, " {name}<{}", feature.values[allowed.count_ones() as usize])
            } else if is_low_run(others) {
                write!(f, " {name}>={}", feature.values[others.count_ones() as usize])
            } else if others.count_ones() < allowed.count_ones() {
                write!(f, " {name}!={}", list(others))
            } else {
                write!(f, " {name}={}", list(allowed))
            }
        })
    }
}

#[test]
fn the_table_is_written_as_it_is_read() {
    let lines: Vec<_> =
        include_str!("model.txt").lines().filter(|line| !line.starts_with('#')).collect();
    assert!((100..=MOST_RULES).contains(&lines.len()));
    lines.iter().for_each(|&line| assert_eq!(Rule::parse(line).unwrap().to_string(), line));
}
