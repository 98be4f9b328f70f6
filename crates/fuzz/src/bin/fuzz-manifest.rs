#![cfg_attr(feature = "libfuzzer", no_main)]

forkyard_fuzz::target!(manifest);
