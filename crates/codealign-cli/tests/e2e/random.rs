//! Seeded random programs and policies.

use codealign::Arch;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use std::fmt::Write;
use std::ops::Range;

const EXIT: u32 = 9999;

pub fn seeded(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(seed)
}

pub fn policy(rng: &mut ChaCha8Rng, arch: Arch) -> String {
    let mut log2 = || rng.random_range(2..=6);
    let flags = [
        format!("-malign-loops={}", log2()),
        format!("-malign-jumps={}", log2()),
        format!("-falign-functions={}:{}", 1 << log2(), 1 << log2()),
        format!("-falign-labels={}:{}:{}", 1 << log2(), 3 * log2(), 1 << log2()),
        format!("-align-all-blocks={}", log2()),
        format!("-align-all-nofallthru-blocks={}", log2() + 2),
        format!("-max-bytes-for-alignment={}", 4 * log2()),
        format!("-prefalign={}", log2()),
        "-flimit-function-alignment".into(),
        format!("-ffit-loops={}", 4 << log2()),
        "-mbranches-within-32B-boundaries".into(),
        "--fill=trap".into(),
        if arch == Arch::Alpha { "--preset=gcc" } else { "--preset=ryujit" }.into(),
        "--preset=gcc".into(),
        "--preset=fit".into(),
        if arch == Arch::X86_64 { "-mshort-branches" } else { "-gcoff" }.into(),
    ];
    flags.into_iter().filter(|_| rng.random_bool(0.4)).collect::<Vec<_>>().join(" ")
}

/// Functions with arbitrary control flow, irreducible too, each with `; print:` lines.
/// Every block spends fuel, so each call ends.
pub fn program(rng: &mut ChaCha8Rng, functions: usize) -> String {
    program_of(rng, functions, 2..14)
}

/// The same, with so many `blocks` in each function.
pub fn program_of(rng: &mut ChaCha8Rng, functions: usize, blocks: Range<u32>) -> String {
    let mut writer = Writer { rng, text: String::new(), values: 0 };
    (0..functions).for_each(|index| writer.function(index, blocks.clone()));
    writer.text
}

struct Writer<'a> {
    rng: &'a mut ChaCha8Rng,
    text: String,
    values: u32,
}

impl Writer<'_> {
    fn line(&mut self, line: impl AsRef<str>) {
        writeln!(self.text, "{}", line.as_ref()).unwrap();
    }

    fn fresh(&mut self) -> String {
        self.values += 1;
        format!("v{}", self.values)
    }

    fn value(&mut self, instruction: impl AsRef<str>) -> String {
        let name = self.fresh();
        self.line(format!("    {name} = {}", instruction.as_ref()));
        name
    }

    fn pick(&mut self, words: &'static str) -> &'static str {
        words.split(' ').collect::<Vec<_>>().choose(self.rng).unwrap()
    }

    fn function(&mut self, index: usize, blocks: Range<u32>) {
        let blocks = self.rng.random_range(blocks);
        self.values = 2;
        self.line(format!(
            "function %f{index}(i64, i64, i64) -> i64 {{\n    ss0 = explicit_slot 16, align = 8"
        ));
        self.line(format!(
            "    fn0 = colocated %f{}(i64, i64, i64) -> i64",
            index.saturating_sub(1)
        ));
        self.line("block0(v0: i64, v1: i64, v2: i64):\n    jump block1(v0, v1, v2)");
        (1..=blocks).for_each(|block| self.block(block, blocks, index > 0));
        let result = self.fresh();
        self.line(format!("block{EXIT}({result}: i64):\n    return {result}\n}}"));
        for _ in 0..3 {
            let [a, b] = [(); 2].map(|()| self.rng.random::<i64>() >> self.rng.random_range(0..64));
            self.line(format!("; print: %f{index}({a}, {b}, 60)"));
        }
    }

    fn block(&mut self, block: u32, blocks: u32, may_call: bool) {
        let [mut a, mut b, fuel] = [(); 3].map(|()| self.fresh());
        let cold = if self.rng.random_bool(0.15) { " cold" } else { "" };
        self.line(format!("block{block}({a}: i64, {b}: i64, {fuel}: i64){cold}:"));
        let one = self.value("iconst.i64 1");
        for _ in 0..self.rng.random_range(0..6) {
            let result = if may_call && self.rng.random_ratio(1, 30) {
                self.value(format!("call fn0({b}, {a}, {one})"))
            } else {
                self.operation(&a, &b)
            };
            // Mixing keeps the state from settling at zero.
            let salt = self.rng.random::<i64>() >> self.rng.random_range(0..64);
            let salt = self.value(format!("iconst.i64 {salt}"));
            let salted = self.value(format!("bxor {a}, {salt}"));
            a = b;
            b = self.value(format!("iadd {result}, {salted}"));
        }
        let fuel = self.value(format!("isub {fuel}, {one}"));
        let sum = self.value(format!("iadd {a}, {b}"));
        self.line(format!(
            "    brif {fuel}, block{0}, block{EXIT}({sum})\nblock{0}:",
            block + blocks
        ));
        let targets = [(); 4]
            .map(|()| format!("block{}({a}, {b}, {fuel})", self.rng.random_range(1..=blocks)));
        let choice = self.value(format!("bxor {sum}, {fuel}"));
        let terminator = match self.rng.random_range(0..5) {
            0 => format!("jump {}", targets[0]),
            1 => {
                let low = self.value(format!("ireduce.i32 {choice}"));
                let mask = self.value("iconst.i32 3");
                format!(
                    "br_table {}, {}, [{}]",
                    self.value(format!("band {low}, {mask}")),
                    targets[0],
                    targets[1..].join(", ")
                )
            }
            _ => format!(
                "brif {}, {}, {}",
                self.value(format!("band {choice}, {one}")),
                targets[0],
                targets[1]
            ),
        };
        self.line(format!("    {terminator}"));
    }

    /// Some scalar operation at some width, with its result widened again.
    fn operation(&mut self, a: &str, b: &str) -> String {
        let ty = self.pick("i8 i16 i32 i64");
        let [x, y] = [a, b].map(|wide| {
            if ty == "i64" { wide.to_owned() } else { self.value(format!("ireduce.{ty} {wide}")) }
        });
        let y = if self.rng.random_ratio(1, 4) {
            let small = self.rng.random_range(-100..120);
            self.value(format!("iconst.{ty} {small}"))
        } else {
            y
        };
        let instruction = match self.rng.random_range(0..9) {
            0..=2 => format!(
                "{} {x}, {y}",
                self.pick(
                    "iadd isub imul band bor bxor ishl ushr sshr rotl rotr umin umax smin smax"
                )
            ),
            3 => format!("{} {x}", self.pick("ineg iabs bnot clz ctz popcnt bitrev")),
            4 => {
                // Neither 0 nor -1, so that no division traps.
                let [two, mask] =
                    [2, -2].map(|constant| self.value(format!("iconst.{ty} {constant}")));
                let even = self.value(format!("band {y}, {mask}"));
                format!(
                    "{} {x}, {}",
                    self.pick("udiv urem sdiv srem"),
                    self.value(format!("bor {even}, {two}"))
                )
            }
            5 => {
                let condition = self.pick("eq ne slt sle sgt sge ult ule ugt uge");
                format!("select {}, {x}, {y}", self.value(format!("icmp {condition} {x}, {y}")))
            }
            6 => {
                let slot = self.value("stack_addr.i64 ss0");
                let offset = self.rng.random_range(0..8);
                self.line(format!("    store {a}, {slot}\n    store {b}, {slot}+8"));
                format!("load.{ty} {slot}+{offset}")
            }
            _ => return self.float_operation(&x, &y),
        };
        let narrow = self.value(instruction);
        if ty == "i64" {
            narrow
        } else {
            let extend = self.pick("uextend sextend");
            self.value(format!("{extend}.i64 {narrow}"))
        }
    }

    /// The saturating conversion hides the one thing that targets may differ in: NaN bits.
    fn float_operation(&mut self, x: &str, y: &str) -> String {
        let ty = self.pick("f32 f64");
        let [p, q] = [x, y].map(|integer| {
            let convert = self.pick("fcvt_from_sint fcvt_from_uint");
            self.value(format!("{convert}.{ty} {integer}"))
        });
        let operation = self.pick("fadd fsub fmul fdiv fdiv fmin fmax fcopysign");
        let mut result = self.value(format!("{operation} {p}, {q}"));
        if self.rng.random_bool(0.5) {
            let operation = self.pick("sqrt fneg fabs floor ceil trunc nearest");
            result = self.value(format!("{operation} {result}"));
        }
        if self.rng.random_bool(0.3) {
            let condition = self.pick("eq ne lt le gt ge ord uno ult ule ugt uge");
            let holds = self.value(format!("fcmp {condition} {result}, {q}"));
            result = self.value(format!("select {holds}, {p}, {q}"));
        }
        let convert = self.pick("fcvt_to_sint_sat fcvt_to_uint_sat");
        self.value(format!("{convert}.i64 {result}"))
    }
}
