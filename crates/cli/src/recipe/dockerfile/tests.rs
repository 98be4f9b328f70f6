use std::fs;

use super::*;

fn read(dockerfile: &str, files: &[(&str, &str)]) -> Result<Recipe> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [("Dockerfile", dockerfile)].iter().chain(files) {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let file = folder.path().join("Dockerfile");
    from_dockerfile(&Context::at(folder.path(), &file)?, &file, &[("GIVEN".into(), "a$b".into())])
}

fn steps(recipe: &Recipe) -> Vec<String> {
    recipe.steps.iter().map(|step| format!("{} {}", step.r#type, step.args.join("|"))).collect()
}

const CLEAN: &str = r#"# syntax=docker/dockerfile:1
ARG TAG=3
from --platform=$BUILDPLATFORM alpine:${TAG} as only

arg TAG
ARG GIVEN=unused UNSET
Env A="x y" B='$A' \
    # a comment
    C=$A\ z
ENV OLD two words
run echo one \
  # a comment

  && echo "two"
SHELL ["/bin/bash", "-c"]
RUN <<END
echo three
END
RUN ["echo", "$A"]
COPY --chown=1:2 --chmod=600 file$TAG "/to"
EXPOSE 80
HEALTHCHECK --interval=5s CMD test -e /up
ENTRYPOINT ["serve", "a b"]
CMD ["--fast"]
"#;

#[test]
fn a_dockerfile_is_read_however_it_was_saved() {
    let crlf = CLEAN.replace('\n', "\r\n");
    for text in [
        CLEAN,
        &crlf,
        &format!("\u{feff}{crlf}"),
        CLEAN.trim_end(),
        &CLEAN.replace("\\\n", "\\ \t\n"),
    ] {
        let recipe = read(text, &[("file3", "")]).unwrap();
        let expected = [
            "ARG TAG|3",
            r"ARG GIVEN|a\$b",
            r"ENV A|x y|B|\$A|C|$A z",
            "ENV OLD|two words",
            r#"EXEC /bin/sh|-c|echo one   && echo "two""#,
            "EXEC /bin/bash|-c|echo three\n",
            "EXEC echo|$A",
            "COPY file3|/to|1:2|600",
        ];
        assert_eq!(steps(&recipe), expected);
        assert_eq!(
            (recipe.from.as_str(), recipe.steps[2].label.as_str()),
            ("alpine:3", "line 7: ENV A B C")
        );
        assert_eq!(
            [recipe.start.unwrap(), recipe.ready.unwrap()],
            ["serve 'a b' --fast", "test -e /up"]
        );
    }
}

#[test]
fn what_is_not_supported_is_refused_with_its_line() {
    for (line, cause) in [
        ("FROM other", "a second FROM"),
        ("ONBUILD RUN x", "ONBUILD"),
        ("FROBNICATE x", "unknown instruction"),
        ("COPY --from=builder a b", "--from"),
        ("RUN --mount=type=secret,id=a x", "--mount"),
        ("ADD https://example.test/a /", "a URL"),
        ("COPY absent /", "absent"),
        ("COPY ../outside /", "outside"),
        ("ENV A=\"open", "quote"),
        ("ENV A=${B%x}", "${B%x}"),
    ] {
        let error =
            format!("{:#}", read(&format!("FROM base\r\n\r\n{line}\r\n"), &[]).err().unwrap());
        assert!(error.contains("Dockerfile, line 3") && error.contains(cause), "{error}");
    }
}

#[test]
fn ignored_files_are_left_out_and_only_contents_decide_the_hash() {
    let ignore = (
        ".dockerignore",
        "\u{feff}# a comment\r\n\r\n/build/ \r\n**/*.log\r\n!build/keep\r\nDocker*\r\n.docker*\r\n",
    );
    let copied = |source: &str, text| {
        let files = [
            ignore,
            ("a.py", text),
            ("build/keep", ""),
            ("build/x", ""),
            ("src/b.py", ""),
            ("src/c.log", ""),
        ];
        let upload =
            read(&format!("FROM base\nCOPY {source} /"), &files).unwrap().uploads.remove(0);
        let mut archive = tar::Archive::new(upload.file);
        let names =
            archive.entries().unwrap().map(|it| it.unwrap().path().unwrap().display().to_string());
        (names.collect::<Vec<_>>().join(" "), upload.hash)
    };
    assert_eq!(copied(".", "").0, "a.py build/keep src src/b.py");
    assert_eq!([copied("*.py", "").0, copied("./s?c/", "").0], ["a.py", "src src/b.py"]);
    assert_eq!(copied(".", "").1, copied(".", "").1);
    assert_ne!(copied(".", "").1, copied(".", "changed").1);
}
