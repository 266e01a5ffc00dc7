//! Seeded random CLIF that keeps more values alive than there are registers. It has explicit stack slots, lets
//! their addresses out, and calls and returns under each convention.

use rand::Rng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand_chacha::ChaCha8Rng;
use std::fmt::Write;

const CONVENTIONS: [&str; 4] = ["system_v", "tail", "fast", "windows_fastcall"];
const SLOT_BYTES: u32 = 32;

/// A function takes fuel, a pointer to some bytes of a caller's slot, and then its `values`.
#[derive(Clone)]
struct Signature {
    convention: &'static str,
    values: usize,
    results: usize,
}

impl Signature {
    fn text(&self) -> String {
        let list = |count| vec!["i64"; count].join(", ");
        format!("({}) -> {} {}", list(2 + self.values), list(self.results), self.convention)
    }
}

/// Each function may call those before it, and has a caller with `; print:` lines.
pub fn program(rng: &mut ChaCha8Rng, functions: usize) -> String {
    let level = *["none", "speed", "speed"].choose(rng).unwrap();
    let text = format!(
        "set opt_level={level}\nset preserve_frame_pointers=true\nset enable_multi_ret_implicit_sret=true\n"
    );
    let mut writer =
        Writer { rng, text, names: 0, signatures: Vec::new(), live: Vec::new(), slots: 0 };
    for _ in 0..functions {
        let signature = Signature {
            convention: CONVENTIONS.choose(writer.rng).unwrap(),
            values: writer.rng.random_range(1..10),
            results: *[1, 1, 1, 2, 3, 9].choose(writer.rng).unwrap(),
        };
        writer.function(&signature);
        writer.entry(&signature);
        writer.signatures.push(signature);
    }
    writer.text
}

#[derive(Clone)]
struct Value {
    name: String,
    ty: &'static str,
}

struct Writer<'a> {
    rng: &'a mut ChaCha8Rng,
    text: String,
    names: u32,
    signatures: Vec<Signature>,
    /// The values that every block takes and passes on.
    live: Vec<Value>,
    slots: u32,
}

impl Writer<'_> {
    fn line(&mut self, line: impl AsRef<str>) {
        writeln!(self.text, "{}", line.as_ref()).unwrap();
    }

    fn fresh(&mut self, count: usize) -> Vec<String> {
        self.names += count as u32;
        (self.names - count as u32..self.names).map(|number| format!("v{number}")).collect()
    }

    fn define(&mut self, instruction: impl AsRef<str>) -> String {
        let name = self.fresh(1).remove(0);
        self.line(format!("    {name} = {}", instruction.as_ref()));
        name
    }

    fn pick(&mut self, words: &'static str) -> &'static str {
        words.split(' ').collect::<Vec<_>>().choose(self.rng).unwrap()
    }

    fn convert(&mut self, value: &Value, to: &str) -> String {
        let bits = |ty: &str| ty[1..].parse::<u32>().unwrap();
        let operation = match bits(value.ty).cmp(&bits(to)) {
            std::cmp::Ordering::Equal => return value.name.clone(),
            std::cmp::Ordering::Less => self.pick("uextend uextend sextend"),
            std::cmp::Ordering::Greater => "ireduce",
        };
        self.define(format!("{operation}.{to} {}", value.name))
    }

    fn any(&mut self, ty: &str) -> String {
        if self.rng.random_ratio(1, 8) {
            let constant = *[0, 0, 1, -1, 77].choose(self.rng).unwrap();
            return self.define(format!("iconst.{ty} {constant}"));
        }
        let value = self.live.choose(self.rng).unwrap().clone();
        self.convert(&value, ty)
    }

    /// Mixes `value` into one of the live ones, so that the result depends on it.
    fn absorb(&mut self, value: Value) {
        let index = self.rng.random_range(0..self.live.len());
        let value = self.convert(&value, self.live[index].ty);
        let operation = self.pick("iadd bxor isub");
        self.live[index].name =
            self.define(format!("{operation} {}, {value}", self.live[index].name));
    }

    fn function(&mut self, signature: &Signature) {
        let index = self.signatures.len();
        self.names = 0;
        self.line(format!("function %f{index}{} {{", signature.text()));
        self.slots = self.rng.random_range(0..3);
        for slot in 0..self.slots {
            self.line(format!("    ss{slot} = explicit_slot {SLOT_BYTES}, align = 8"));
        }
        for (callee, signature) in self.signatures.clone().iter().enumerate() {
            let colocated = self.pick("colocated ");
            self.line(format!("    fn{callee} = {colocated} %f{callee}{}", signature.text()));
        }
        let parameters = self.fresh(2 + signature.values);
        self.line(format!("block0({}: i64):", parameters.join(": i64, ")));
        self.live =
            parameters[2..].iter().map(|it| Value { name: it.clone(), ty: "i64" }).collect();
        for _ in 0..self.rng.random_range(2..24) {
            let value = self.operation();
            self.live.push(value);
        }
        for slot in 0..self.slots {
            let address = self.define(format!("stack_addr.i64 ss{slot}"));
            for offset in (0..SLOT_BYTES).step_by(8) {
                let value = self.any("i64");
                self.line(format!("    store {value}, {address}+{offset}"));
            }
        }
        let blocks = self.rng.random_range(1..9);
        let first = self.jump_to(1, "v0");
        self.line(format!("    jump {first}"));
        for block in 1..=blocks {
            self.block(block, blocks);
        }
        self.exit(blocks + 1, signature);
    }

    /// Passes the live values on, with a few of one type swapped or doubled.
    fn jump_to(&mut self, block: u32, fuel: &str) -> String {
        let mut passed = self.live.clone();
        for _ in 0..self.rng.random_range(0..4) {
            let [a, b] = [(); 2].map(|()| self.rng.random_range(0..passed.len()));
            if passed[a].ty == passed[b].ty && self.rng.random_ratio(1, 4) {
                passed[a] = passed[b].clone();
            } else if passed[a].ty == passed[b].ty {
                passed.swap(a, b);
            }
        }
        let names: Vec<_> = passed.into_iter().map(|it| it.name).collect();
        format!("block{block}({fuel}, {})", names.join(", "))
    }

    /// Returns the block's fuel.
    fn begin_block(&mut self, block: u32) -> String {
        let mut names = self.fresh(1 + self.live.len());
        let mut parameters = format!("{}: i64", names[0]);
        for (value, name) in self.live.iter_mut().zip(names.drain(1..)) {
            write!(parameters, ", {name}: {}", value.ty).unwrap();
            value.name = name;
        }
        let cold = if self.rng.random_ratio(1, 8) { " cold" } else { "" };
        self.line(format!("block{block}({parameters}){cold}:"));
        names.remove(0)
    }

    fn block(&mut self, block: u32, blocks: u32) {
        let fuel = self.begin_block(block);
        for _ in 0..self.rng.random_range(0..8) {
            match self.rng.random_range(0..10) {
                0 if !self.signatures.is_empty() => self.call(),
                1 | 2 => self.touch_memory(),
                _ => {
                    let value = self.operation();
                    self.absorb(value);
                }
            }
        }
        let one = self.define("iconst.i64 1");
        let fuel = self.define(format!("isub {fuel}, {one}"));
        let exit = self.jump_to(blocks + 1, &fuel);
        let rest = block + 100;
        self.line(format!("    brif {fuel}, block{rest}, {exit}\nblock{rest}:"));
        let targets = [(); 4].map(|()| {
            let target = self.rng.random_range(1..=blocks);
            self.jump_to(target, &fuel)
        });
        let value = self.any("i64");
        let mixed = self.define(format!("bxor {value}, {fuel}"));
        let low = self.define(format!("ireduce.i32 {mixed}"));
        let mask = self.pick("1 3");
        let mask = self.define(format!("iconst.i32 {mask}"));
        let choice = self.define(format!("band {low}, {mask}"));
        let terminator = match self.rng.random_range(0..5) {
            0 => format!("jump {}", targets[0]),
            1 => format!("br_table {choice}, {}, [{}]", targets[0], targets[1..].join(", ")),
            _ => format!("brif {choice}, {}, {}", targets[0], targets[1]),
        };
        self.line(format!("    {terminator}"));
    }

    fn operation(&mut self) -> Value {
        let ty = self.pick("i8 i16 i32 i32 i32 i64 i64 i64");
        let x = self.any(ty);
        let y = self.any(ty);
        let instruction = match self.rng.random_range(0..8) {
            0 => format!("{} {x}", self.pick("ineg iabs bnot clz ctz popcnt")),
            1 => {
                // Neither 0 nor -1, so that no division traps.
                let two = self.define(format!("iconst.{ty} 2"));
                let doubled = self.define(format!("iadd {y}, {y}"));
                let divisor = self.define(format!("bor {doubled}, {two}"));
                format!("{} {x}, {divisor}", self.pick("udiv urem sdiv srem"))
            }
            2 => {
                let condition = self.pick("eq ne slt sge ult ugt");
                let holds = self.define(format!("icmp {condition} {x}, {y}"));
                format!("select {holds}, {}, {}", self.any(ty), self.any(ty))
            }
            3 => {
                let float = self.define(format!("fcvt_from_sint.f64 {x}"));
                let whole = self.define(format!("fcvt_to_uint_sat.i64 {float}"));
                return Value { name: whole, ty: "i64" };
            }
            _ => {
                let operations =
                    "iadd isub imul umulhi smulhi band bor bxor ishl ushr sshr rotl umin";
                format!("{} {x}, {y}", self.pick(operations))
            }
        };
        Value { name: self.define(instruction), ty }
    }

    /// One of its own slots, or the caller's.
    fn pointer(&mut self) -> String {
        let slot = self.rng.random_range(0..=self.slots);
        if slot == self.slots {
            "v1".into()
        } else {
            self.define(format!("stack_addr.i64 ss{slot}"))
        }
    }

    fn touch_memory(&mut self) {
        let mut address = self.pointer();
        if self.rng.random_ratio(1, 3) {
            let value = self.any("i64");
            let mask = self.define("iconst.i64 8");
            let index = self.define(format!("band {value}, {mask}"));
            address = self.define(format!("iadd {address}, {index}"));
        }
        let ty = self.pick("i8 i16 i32 i64 i64 i64");
        let offset = *[0, 0, 4, 8, 16].choose(self.rng).unwrap();
        let flags = self.pick("notrap ");
        if self.rng.random() {
            let value = self.any(ty);
            self.line(format!("    store {flags} {value}, {address}+{offset}"));
        } else {
            let name = self.define(format!("load.{ty} {flags} {address}+{offset}"));
            self.absorb(Value { name, ty });
        }
    }

    /// The callee has fuel for two blocks, which bounds the whole run.
    fn arguments(&mut self, pointer: String, values: usize) -> String {
        let mut arguments = vec![self.define("iconst.i64 2"), pointer];
        arguments.extend((0..values).map(|_| self.any("i64")));
        arguments.join(", ")
    }

    fn call(&mut self) {
        let callee = self.rng.random_range(0..self.signatures.len());
        let Signature { values, results, .. } = self.signatures[callee];
        let pointer = self.pointer();
        let arguments = self.arguments(pointer, values);
        let results = self.fresh(results);
        self.line(format!("    {} = call fn{callee}({arguments})", results.join(", ")));
        for name in results {
            self.absorb(Value { name, ty: "i64" });
        }
    }

    fn exit(&mut self, block: u32, signature: &Signature) {
        self.begin_block(block);
        let mut live = self.live.clone();
        live.shuffle(self.rng);
        let wide: Vec<_> = live.iter().map(|value| self.convert(value, "i64")).collect();
        let hash = self.hash(&wide);
        let is_alike = |it: &Signature| it.convention == "tail" && it.results == signature.results;
        if is_alike(signature)
            && let Some(callee) = self.signatures.iter().position(is_alike)
        {
            self.line(format!("    store {hash}, v1"));
            let arguments = self.arguments("v1".into(), self.signatures[callee].values);
            return self.line(format!("    return_call fn{callee}({arguments})\n}}"));
        }
        let mut results = vec![hash];
        results.extend((1..signature.results).map(|_| self.any("i64")));
        self.line(format!("    return {}\n}}", results.join(", ")));
    }

    fn hash(&mut self, values: &[String]) -> String {
        let factor = self.define("iconst.i64 0x9e3779b97f4a7c15");
        let mut hash = factor.clone();
        for value in values {
            let mixed = self.define(format!("bxor {hash}, {value}"));
            hash = self.define(format!("imul {mixed}, {factor}"));
        }
        hash
    }

    /// Calls the function just written, and returns a hash of its results and of the memory that it was lent.
    fn entry(&mut self, signature: &Signature) {
        let index = self.signatures.len();
        self.names = 2;
        self.line(format!("function %entry{index}(i64, i64) -> i64 {{"));
        self.line(format!("    ss0 = explicit_slot {SLOT_BYTES}, align = 8"));
        self.line(format!("    fn0 = colocated %f{index}{}", signature.text()));
        self.line("block0(v0: i64, v1: i64):");
        let address = self.define("stack_addr.i64 ss0");
        let offsets = (0..SLOT_BYTES).step_by(8);
        offsets.clone().for_each(|offset| self.line(format!("    store v1, {address}+{offset}")));
        let fuel = self.define("iconst.i64 40");
        let values = ["v0", "v1"].repeat(signature.values)[..signature.values].join(", ");
        let mut seen = self.fresh(signature.results);
        self.line(format!("    {} = call fn0({fuel}, {address}, {values})", seen.join(", ")));
        seen.extend(offsets.map(|offset| self.define(format!("load.i64 {address}+{offset}"))));
        let hash = self.hash(&seen);
        self.line(format!("    return {hash}\n}}"));
        for _ in 0..3 {
            let [a, b] = [(); 2].map(|()| self.rng.random::<i64>() >> self.rng.random_range(0..40));
            self.line(format!("; print: %entry{index}({a}, {b})"));
        }
    }
}
