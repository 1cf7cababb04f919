// Each thread runs the cell for one hidden unit. See units_vec4.wgsl for the alternative.

alias Units = f32;
alias Slots = vec4f;
const UNITS_PER_THREAD = 1u;
