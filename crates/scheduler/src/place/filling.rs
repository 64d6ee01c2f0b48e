//! How well an allocation would fill a node.

use waggon_model::{Algorithm, Capacity};

/// A share of a node that is too small to matter, so that a nearly full node counts as even.
const CRUMB: f32 = 0.02;

/// From 0 to 1.
pub(super) fn fit_score(
    algorithm: Algorithm,
    usable: Capacity,
    used: Capacity,
    ask: Capacity,
) -> f32 {
    let shares = |free: Capacity| {
        [(free.cpu.0, usable.cpu.0), (free.memory.0, usable.memory.0)]
            .map(|(free, of)| free as f32 / of.max(1) as f32)
    };
    let fullness = |[cpu, memory]: [f32; 2]| (20.0 - 10_f32.powf(cpu) - 10_f32.powf(memory)) / 18.0;
    let left @ [cpu, memory] = shares(usable - used - ask);
    match algorithm {
        Algorithm::Spread => 1.0 - fullness(left),
        // Memory is of no use on a node that has no CPU left, nor the reverse. Only the lead over an
        // empty node is discounted for that, or alike work would leave every node half empty.
        Algorithm::Binpack => {
            let evenness = (cpu.min(memory) + CRUMB) / (cpu.max(memory) + CRUMB);
            let alone = fullness(shares(usable - ask));
            alone + (fullness(left) - alone) * evenness.powi(2)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn binpack(used: [u64; 2], ask: [u64; 2]) -> f32 {
        let capacity = |[cpu, memory]: [u64; 2]| {
            let mut it = Capacity::default();
            (it.cpu.0, it.memory.0) = (cpu, memory);
            it
        };
        fit_score(Algorithm::Binpack, capacity([100, 100]), capacity(used), capacity(ask))
    }

    #[test]
    fn binpack_prefers_a_full_node_and_one_that_is_left_even_but_never_an_empty_one() {
        assert!(binpack([60, 60], [10, 10]) > binpack([30, 30], [10, 10]));
        assert!(binpack([20, 50], [30, 5]) > binpack([70, 20], [30, 5]));
        assert!(binpack([70, 1], [30, 1]) > binpack([0, 0], [30, 1]));
    }
}
