//! Tests of `src/runtime` and `src/conformance`.

mod conformance;
mod device_report;
mod device_selection;
pub mod memory_budget;
mod startup_check;
