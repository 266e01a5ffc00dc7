//! Random functions of one number, with loops, tables, calls, traps, constants and more values than registers.

use codealign::crates::cranelift_codegen::Context;
use codealign::crates::cranelift_codegen::cursor::{Cursor, FuncCursor};
use codealign::crates::cranelift_codegen::ir::types::{F64, I32, I64};
use codealign::crates::cranelift_codegen::ir::{
    AbiParam, Block, BlockArg, FuncRef, Function, InstBuilder, JumpTableData, Signature, SourceLoc,
    Value,
};
use codealign::crates::cranelift_codegen::isa::CallConv;
use codealign::crates::cranelift_module::{FuncId, Linkage, Module};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const BLOCKS: usize = 8;
const VALUES: usize = 18;
/// The blocks that one call goes through.
const STEPS: i64 = 30;

pub fn signature(convention: CallConv) -> Signature {
    let mut signature = Signature::new(convention);
    signature.params.push(AbiParam::new(I64));
    signature.returns.push(AbiParam::new(I64));
    signature
}

/// Defines `count` functions, of which all but the first call the first. `inspect` sees each one's context.
pub fn define(
    module: &mut impl Module,
    count: u64,
    mut inspect: impl FnMut(&Context),
) -> Vec<FuncId> {
    let signature = signature(module.isa().default_call_conv());
    let mut ids = Vec::new();
    for seed in 0..count {
        let id = module.declare_function(&format!("f{seed}"), Linkage::Export, &signature).unwrap();
        let mut context = module.make_context();
        context.func.signature = signature.clone();
        let callee = ids.first().map(|&it| module.declare_func_in_func(it, &mut context.func));
        fill(&mut context.func, seed, callee);
        module.define_function(id, &mut context).unwrap();
        inspect(&context);
        ids.push(id);
    }
    ids
}

/// Gives `function`, which has only its signature, a body.
pub fn fill(function: &mut Function, seed: u64, callee: Option<FuncRef>) {
    let mut writer =
        Writer { cursor: FuncCursor::new(function), rng: ChaCha8Rng::seed_from_u64(seed), callee };
    let entry = writer.block(1);
    let blocks: Vec<_> = (0..BLOCKS).map(|_| writer.block(VALUES + 1)).collect();
    let exit = writer.block(VALUES + 1);

    let input = writer.enter(entry)[0];
    let mut state = vec![writer.cursor.ins().iconst(I64, STEPS)];
    for _ in 0..VALUES {
        let factor = writer.cursor.ins().iconst(I64, writer.rng.random::<i64>());
        state.push(writer.cursor.ins().imul(input, factor));
    }
    writer.cursor.ins().jump(blocks[0], &arguments(&state));
    for (index, &block) in blocks.iter().enumerate() {
        writer.step(block, blocks[(index + 1) % BLOCKS], &blocks, exit);
    }
    let state = writer.enter(exit);
    let sum = state.into_iter().reduce(|sum, value| writer.cursor.ins().iadd(sum, value));
    writer.cursor.ins().return_(&[sum.unwrap()]);
}

fn arguments(values: &[Value]) -> Vec<BlockArg> {
    values.iter().map(|&value| value.into()).collect()
}

struct Writer<'a> {
    cursor: FuncCursor<'a>,
    rng: ChaCha8Rng,
    callee: Option<FuncRef>,
}

impl Writer<'_> {
    fn block(&mut self, parameters: usize) -> Block {
        let function = &mut *self.cursor.func;
        let block = function.dfg.make_block();
        function.layout.append_block(block);
        (0..parameters).for_each(|_| _ = function.dfg.append_block_param(block, I64));
        block
    }

    fn enter(&mut self, block: Block) -> Vec<Value> {
        self.cursor.goto_bottom(block);
        self.cursor.set_srcloc(SourceLoc::new(100 + block.as_u32()));
        self.cursor.func.dfg.block_params(block).to_vec()
    }

    /// Changes some values, counts one step, and goes on to `next` or another of `blocks`.
    fn step(&mut self, block: Block, next: Block, blocks: &[Block], exit: Block) {
        let mut state = self.enter(block);
        for _ in 0..4 {
            let [to, from] = [(); 2].map(|()| self.rng.random_range(1..=VALUES));
            state[to] = self.combine(state[to], state[from]);
        }
        let one = self.cursor.ins().iconst(I64, 1);
        state[0] = self.cursor.ins().isub(state[0], one);
        let rest = self.block(0);
        let passed = arguments(&state);
        self.cursor.ins().brif(state[0], rest, &[], exit, &passed);
        self.enter(rest);
        if self.rng.random_ratio(1, 5) {
            self.cursor.func.layout.set_cold(rest);
        }

        let cases = *[1, 3, 15].choose(&mut self.rng).unwrap();
        let mask = self.cursor.ins().iconst(I64, cases);
        let index = self.cursor.ins().band(state[self.rng.random_range(1..=VALUES)], mask);
        let others: Vec<_> = (0..cases).map(|_| *blocks.choose(&mut self.rng).unwrap()).collect();
        if let [other] = others[..] {
            self.cursor.ins().brif(index, next, &passed, other, &passed);
            return;
        }
        let index = self.cursor.ins().ireduce(I32, index);
        let dfg = &mut self.cursor.func.dfg;
        let default = dfg.block_call(next, &passed);
        let entries: Vec<_> = others.iter().map(|&it| dfg.block_call(it, &passed)).collect();
        let table = dfg.jump_tables.push(JumpTableData::new(default, &entries));
        self.cursor.ins().br_table(index, table);
    }

    fn combine(&mut self, a: Value, b: Value) -> Value {
        let cursor = &mut self.cursor;
        match (self.rng.random_range(0..8), self.callee) {
            (0, Some(callee)) => {
                let call = cursor.ins().call(callee, &[b]);
                let result = cursor.func.dfg.first_result(call);
                cursor.ins().bxor(a, result)
            }
            (1, _) => {
                let one = cursor.ins().iconst(I64, 1);
                let divisor = cursor.ins().bor(b, one);
                let quotient = cursor.ins().udiv(a, divisor);
                cursor.ins().iadd(a, quotient)
            }
            (2, _) => {
                let constant = cursor.ins().iconst(I64, self.rng.random::<i64>());
                cursor.ins().bxor(a, constant)
            }
            (3, _) => {
                let float = cursor.ins().fcvt_from_sint(F64, b);
                let whole = cursor.ins().fcvt_to_sint_sat(I64, float);
                cursor.ins().isub(a, whole)
            }
            (4 | 5, _) => cursor.ins().rotl(a, b),
            _ => cursor.ins().iadd(a, b),
        }
    }
}
