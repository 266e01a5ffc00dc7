//! Comparisons, and what consumes them: branches, selects and traps.

use super::Lowering;
use super::builder::{Source, Word};
use crate::isa::{BPT, COMPLETED, NEGATED};
use crate::machine::Op;
use cranelift_codegen::ir::condcodes::{CondCode, FloatCC, IntCC};
use cranelift_codegen::ir::{self, InstructionData, Opcode, Value};
use regalloc2::{Operand, RegClass};

/// A branch instruction, and the register that it tests.
#[derive(Clone, Copy, Debug)]
pub(super) struct Test {
    pub branch: u32,
    pub on: Source,
}

impl Test {
    fn negated_if(self, negates: bool) -> Self {
        Self { branch: if negates { self.branch ^ NEGATED } else { self.branch }, ..self }
    }

    fn is_float(self) -> bool {
        self.branch < op!("blbc")
    }

    fn conditional_move(self) -> u32 {
        const MOVES: [(u32, u32); 10] = [
            (op!("beq"), op!("cmoveq")),
            (op!("bne"), op!("cmovne")),
            (op!("blt"), op!("cmovlt")),
            (op!("bge"), op!("cmovge")),
            (op!("ble"), op!("cmovle")),
            (op!("bgt"), op!("cmovgt")),
            (op!("blbc"), op!("cmovlbc")),
            (op!("blbs"), op!("cmovlbs")),
            (op!("fbeq"), op!("fcmoveq")),
            (op!("fbne"), op!("fcmovne")),
        ];
        MOVES
            .iter()
            .find(|&&(branch, _)| branch == self.branch)
            .expect("every test that we make is listed")
            .1
    }
}

impl Lowering<'_> {
    /// `None` if `inst` is no comparison or select.
    pub(super) fn comparison(&mut self, inst: ir::Inst) -> Option<Source> {
        let (opcode, arguments, ty) = self.parts(inst)?;
        let test = match (self.function.dfg.insts[inst], opcode) {
            (InstructionData::IntCompare { cond, args: [x, y], .. }, _) => self.compare(cond, x, y),
            (InstructionData::FloatCompare { cond, args: [x, y], .. }, _) => {
                self.compare_floats(cond, x, y)
            }
            (_, Opcode::Select | Opcode::SelectSpectreGuard) => {
                let test = self.test(arguments[0]);
                let then = self.value(arguments[1]);
                let otherwise = self.value(arguments[2]);
                return Some(self.select(test, crate::abi::class_of(ty), then, otherwise));
            }
            _ => return None,
        };
        // A compare gives 0 or 1, and a float compare 0 or 2.0, whose one set bit is bit 62.
        let (flag, is_negated) = if test.is_float() {
            let bits = self.on_registers(op!("ftoit"), RegClass::Int, test.on, 0);
            (self.op(op!("srl"), bits, 62), test.branch == op!("fbeq"))
        } else {
            (test.on, test.branch == op!("beq"))
        };
        Some(if is_negated { self.op(op!("xor"), flag, 1) } else { flag })
    }

    /// The cheapest test of whether `condition` is not zero.
    pub(super) fn test(&mut self, condition: Value) -> Test {
        match self.definition(condition) {
            Some(InstructionData::IntCompare { cond, args: [x, y], .. }) => {
                let branch = match (cond, self.constant_of(y)) {
                    (IntCC::NotEqual, Some(0)) => return self.test_bits(x),
                    (IntCC::Equal, Some(0)) => return self.test_bits(x).negated_if(true),
                    (IntCC::SignedLessThan, Some(0)) => op!("blt"),
                    (IntCC::SignedLessThanOrEqual, Some(0)) => op!("ble"),
                    (IntCC::SignedGreaterThan, Some(0)) => op!("bgt"),
                    (IntCC::SignedGreaterThanOrEqual, Some(0)) => op!("bge"),
                    _ => return self.compare(cond, x, y),
                };
                Test { branch, on: self.wide_value(x, true) }
            }
            Some(InstructionData::FloatCompare { cond, args: [x, y], .. }) => {
                self.compare_floats(cond, x, y)
            }
            _ => self.test_bits(condition),
        }
    }

    fn test_bits(&mut self, value: Value) -> Test {
        match self.binary(value, Opcode::Band) {
            Some([x, mask]) if self.constant_of(mask) == Some(1) => {
                Test { branch: op!("blbs"), on: self.value(x) }
            }
            _ => Test { branch: op!("bne"), on: self.value(value) },
        }
    }

    /// A test on the 0 or 1 of a compare instruction.
    fn compare(&mut self, condition: IntCC, x: Value, y: Value) -> Test {
        // Only the second operand can be a literal, so "greater" is "not less or equal".
        let (bits, is_signed) = match condition {
            IntCC::Equal => (op!("cmpeq"), false),
            IntCC::SignedLessThan => (op!("cmplt"), true),
            IntCC::SignedLessThanOrEqual => (op!("cmple"), true),
            IntCC::UnsignedLessThan => (op!("cmpult"), false),
            IntCC::UnsignedLessThanOrEqual => (op!("cmpule"), false),
            _ => return self.compare(condition.complement(), x, y).negated_if(true),
        };
        // Sign extension keeps unsigned order, so canonical forms compare as they are.
        let [x, y] = [x, y]
            .map(|value| if is_signed { self.wide_value(value, true) } else { self.value(value) });
        Test { branch: op!("bne"), on: self.op(bits, x, y) }
    }

    fn compare_floats(&mut self, condition: FloatCC, x: Value, y: Value) -> Test {
        let a = self.value(x);
        let b = self.value(y);
        match condition {
            FloatCC::Equal => self.float_test(op!("cmpteq"), a, b),
            FloatCC::Unordered => self.float_test(op!("cmptun"), a, b),
            FloatCC::LessThan => self.float_test(op!("cmptlt"), a, b),
            FloatCC::LessThanOrEqual => self.float_test(op!("cmptle"), a, b),
            FloatCC::GreaterThan | FloatCC::GreaterThanOrEqual => {
                self.compare_floats(condition.swap_args(), y, x)
            }
            FloatCC::OrderedNotEqual => {
                let less = self.float_test(op!("cmptlt"), a, b);
                let greater = self.float_test(op!("cmptlt"), b, a);
                Test { on: self.select(less, RegClass::Float, less.on, greater.on), ..less }
            }
            _ => self.compare_floats(condition.complement(), x, y).negated_if(true),
        }
    }

    pub(super) fn float_test(&mut self, compare: u32, x: Source, y: Source) -> Test {
        Test {
            branch: op!("fbne"),
            on: self.on_registers(compare | COMPLETED, RegClass::Float, x, y),
        }
    }

    /// `x` if it stands to `y` as `condition` says, or else `y`.
    pub(super) fn pick(&mut self, condition: IntCC, x: Value, y: Value) -> Source {
        let test = self.compare(condition, x, y);
        let x = self.value(x);
        let y = self.value(y);
        self.select(test, RegClass::Int, x, y)
    }

    /// A conditional move can test only a register of its own class.
    pub(super) fn select(
        &mut self,
        test: Test,
        class: RegClass,
        then: Source,
        otherwise: Source,
    ) -> Source {
        let test = match (test.is_float(), class) {
            (true, RegClass::Int) => {
                let on = self.on_registers(op!("ftoit"), RegClass::Int, test.on, 0);
                Test { branch: op!("bne"), on }.negated_if(test.branch == op!("fbeq"))
            }
            (false, RegClass::Float) => {
                let flag = self.move_if(test.conditional_move(), RegClass::Int, test.on, 1, 0);
                Test {
                    branch: op!("fbne"),
                    on: self.on_registers(op!("itoft"), RegClass::Float, flag, 0),
                }
            }
            _ => test,
        };
        match otherwise {
            Source::Constant(0..=255) => self.move_if(
                test.negated_if(true).conditional_move(),
                class,
                test.on,
                otherwise,
                then,
            ),
            _ => self.move_if(test.conditional_move(), class, test.on, then, otherwise),
        }
    }

    pub(super) fn trap_if(&mut self, branch: u32, on: Source) {
        let on = self.in_register(on, RegClass::Int);
        self.push(Op::TrapIf(branch), vec![Operand::reg_use(on)]);
    }

    /// `None` if `inst` is no trap or marker.
    pub(super) fn trap(&mut self, inst: ir::Inst) -> Option<Vec<Source>> {
        match self.function.dfg.insts[inst] {
            InstructionData::CondTrap { opcode, arg, .. } => {
                let Test { branch, on } = self.test(arg).negated_if(opcode == Opcode::Trapz);
                self.trap_if(branch, on);
            }
            InstructionData::NullAry { opcode: Opcode::Debugtrap } => {
                self.push_word(Word::new(BPT))
            }
            InstructionData::NullAry { opcode: Opcode::SequencePoint } => {}
            _ => return None,
        }
        Some(Vec::new())
    }
}
