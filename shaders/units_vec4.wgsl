// Each thread runs the cell for four adjacent hidden units.

// One value for each of the thread's units.
alias Units = vec4f;
// `Units` for each slot. Unlike an array indexed in a loop, it always stays in registers.
alias Slots = mat4x4f;
const UNITS_PER_THREAD = 4u;
