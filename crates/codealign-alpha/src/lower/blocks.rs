//! Terminators, and the layout of blocks and the edges between them.

use super::Lowering;
use crate::machine::{Inst, Machine, MachineBlock, Op};
use crate::{Error, abi, subset};
use cranelift_codegen::Context;
use cranelift_codegen::entity::SecondaryMap;
use cranelift_codegen::ir::{self, BlockCall, InstructionData, Opcode};
use regalloc2::{Block, Operand, RegClass, VReg};
use std::collections::HashMap;

/// A way out of a block.
#[derive(Clone)]
struct Edge {
    target: ir::Block,
    /// Builds the constants among the arguments, so that other edges need not.
    code: Vec<Inst>,
    arguments: Vec<VReg>,
}

/// A lowered block.
#[derive(Clone, Default)]
pub(super) struct Lowered {
    code: Vec<Inst>,
    edges: Vec<Edge>,
}

impl Lowering<'_> {
    pub(super) fn block(&mut self, block: ir::Block) -> Result<Lowered, Error> {
        let mut insts = self.function.layout.block_insts(block).rev();
        let calls = self.terminator(insts.next().expect("the verifier found a terminator"))?;
        let mut code: Vec<_> = self.out.drain(..).rev().collect();
        let edges = calls.into_iter().map(|call| self.edge(call)).collect();
        for inst in insts {
            self.instruction(inst)?;
            code.extend(self.out.drain(..).rev());
        }
        code.reverse();
        Ok(Lowered { code, edges })
    }

    /// Returns the successors, in the order that the machine instruction numbers them.
    fn terminator(&mut self, inst: ir::Inst) -> Result<Vec<BlockCall>, Error> {
        let dfg = &self.function.dfg;
        let (op, operand, calls) = match dfg.insts[inst] {
            InstructionData::Jump { destination, .. } => (Op::Jump, None, vec![destination]),
            InstructionData::Trap { .. } => (Op::Trap, None, Vec::new()),
            InstructionData::Brif { arg, blocks, .. } => {
                let test = self.test(arg);
                (Op::Branch(test.branch), Some(test.on), blocks.into())
            }
            InstructionData::BranchTable { arg, table, .. } => {
                let table = &dfg.jump_tables[table];
                let index = self.value(arg);
                let cases = table.as_slice().len() as i64;
                let is_case = self.op(op!("cmpult"), index, cases);
                let index = self.move_if(op!("cmoveq"), RegClass::Int, is_case, cases, index);
                let mut calls = Vec::new();
                let mut numbers = HashMap::new();
                let number = |call: &BlockCall| {
                    let key = (
                        call.block(&dfg.value_lists),
                        call.args(&dfg.value_lists).collect::<Vec<_>>(),
                    );
                    *numbers.entry(key).or_insert_with(|| {
                        calls.push(*call);
                        calls.len() as u32 - 1
                    })
                };
                let entries =
                    table.as_slice().iter().chain([&table.default_block()]).map(number).collect();
                (Op::Switch(entries), Some(index), calls)
            }
            InstructionData::MultiAry { opcode: Opcode::Return, .. } => {
                self.return_values(dfg.inst_args(inst));
                return Ok(Vec::new());
            }
            _ => return Err(subset::refuse(self.function, inst)),
        };
        let operands = operand
            .map(|source| Operand::reg_use(self.in_register(source, RegClass::Int)))
            .into_iter()
            .collect();
        self.push(op, operands);
        Ok(calls)
    }

    fn edge(&mut self, call: BlockCall) -> Edge {
        let lists = &self.function.dfg.value_lists;
        // A constant that is passed on needs a register of its own anyway.
        let was_in_loop = std::mem::take(&mut self.is_in_loop);
        let pass = |value| {
            let source = self.value(value);
            self.in_register(source, abi::class_of(self.ty(value)))
        };
        let arguments =
            call.args(lists).filter_map(|argument| argument.as_value()).map(pass).collect();
        self.is_in_loop = was_in_loop;
        Edge { target: call.block(lists), code: std::mem::take(&mut self.out), arguments }
    }

    /// Lays the blocks out as written, with cold ones last. Each edge of a branch gets a
    /// block of its own for the allocator's moves; the emitter drops the empty ones.
    pub(super) fn connect(
        mut self,
        context: &Context,
        entry: Vec<Inst>,
        mut lowered: SecondaryMap<ir::Block, Lowered>,
    ) -> Machine {
        let function = self.function;
        let mut order: Vec<_> =
            function.layout.blocks().filter(|&block| context.domtree.is_reachable(block)).collect();
        let is_cold = |block| {
            function.is_effectively_cold(block) && function.layout.entry_block() != Some(block)
        };
        order.sort_by_key(|&block| is_cold(block));
        lowered[order[0]].code.splice(0..0, entry);

        let is_jump =
            |block: &Lowered| matches!(block.code.last(), Some(Inst { op: Op::Jump, .. }));
        let mut numbers = SecondaryMap::new();
        let mut count = 0;
        for &block in &order {
            numbers[block] = count;
            count += 1 + if is_jump(&lowered[block]) { 0 } else { lowered[block].edges.len() };
        }

        let mut machine = Machine { registers: self.registers, ..Machine::default() };
        for (position, &block) in order.iter().enumerate() {
            let Lowered { mut code, mut edges } = std::mem::take(&mut lowered[block]);
            let parameters = if position == 0 { &[] } else { function.dfg.block_params(block) };
            let mut own = MachineBlock {
                parameters: parameters.iter().map(|&value| self.register(value)).collect(),
                is_cold: is_cold(block),
                ..MachineBlock::default()
            };
            let jump_block = |edge: &mut Edge, block: MachineBlock| MachineBlock {
                successors: vec![Block::new(numbers[edge.target])],
                arguments: std::mem::take(&mut edge.arguments),
                ..block
            };
            if let ([edge], Some(Inst { op: Op::Jump, .. })) = (&mut edges[..], code.last()) {
                code.splice(code.len() - 1..code.len() - 1, edge.code.drain(..));
                self.append(&mut machine, jump_block(edge, own), code);
                continue;
            }
            // The edge to the next block goes last, so that it falls through.
            let mut edges: Vec<_> = edges.into_iter().enumerate().collect();
            edges.sort_by_key(|(_, edge)| Some(&edge.target) == order.get(position + 1));
            own.successors = vec![Block::invalid(); edges.len()];
            for (place, (successor, _)) in edges.iter().enumerate() {
                own.successors[*successor] = Block::new(numbers[block] + 1 + place);
            }
            self.append(&mut machine, own, code);
            for (_, mut edge) in edges {
                let block = MachineBlock {
                    is_cold: is_cold(block) || is_cold(edge.target),
                    ..MachineBlock::default()
                };
                edge.code.push(Inst {
                    op: Op::Jump,
                    operands: Vec::new(),
                    clobbers: regalloc2::PRegSet::empty(),
                });
                self.append(&mut machine, jump_block(&mut edge, block), edge.code);
            }
        }
        for index in 0..machine.blocks.len() {
            for successor in machine.blocks[index].successors.clone() {
                machine.blocks[successor.index()].predecessors.push(Block::new(index));
            }
        }
        machine
    }

    fn append(&mut self, machine: &mut Machine, mut block: MachineBlock, mut code: Vec<Inst>) {
        for operand in code.iter_mut().flat_map(|inst| &mut inst.operands) {
            *operand = Operand::new(
                self.resolve(operand.vreg()),
                operand.constraint(),
                operand.kind(),
                operand.pos(),
            );
        }
        block.arguments.iter_mut().for_each(|argument| *argument = self.resolve(*argument));
        block.insts = machine.insts.len()..machine.insts.len() + code.len();
        machine.insts.append(&mut code);
        machine.blocks.push(block);
    }
}
