use std::fs;
use std::path::Path;

#[test]
fn the_seeds_and_every_input_that_once_found_a_fault_pass() {
    let targets: [fn(&[u8]); 3] =
        [forkyard_fuzz::agent, forkyard_fuzz::layer, forkyard_fuzz::manifest];
    for (name, target) in ["agent", "layer", "manifest"].into_iter().zip(targets) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("inputs").join(name);
        let files: Vec<_> = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
        assert!(!files.is_empty());
        for file in files {
            println!("{}", file.display());
            target(&fs::read(file).unwrap());
        }
    }
}
