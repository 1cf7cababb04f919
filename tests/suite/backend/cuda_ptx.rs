//! The PTX that ships. `kernels/ptx/build.py assemble` checks that it assembles.

/// Each module adds to the package, and to the time that CI takes.
const MAX_MODULES: usize = 99;

#[test]
fn shipped_ptx_matches_sources() {
    let catalog = charrnn::list_cuda_modules();
    let mut expected: Vec<&str> = catalog.recipes.iter().map(|recipe| &*recipe.key).collect();
    expected.sort_unstable();
    assert!(
        expected == catalog.shipped,
        "the PTX is stale; run `python3 kernels/ptx/build.py`"
    );
    assert!(expected.len() <= MAX_MODULES, "{} modules", expected.len());
}
