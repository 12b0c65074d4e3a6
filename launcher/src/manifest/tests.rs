use super::*;

fn read(text: &str) -> Result<Value, String> {
    let mut manifest = Manifest::parse(format!("kind: Thing\n{text}").as_bytes())?;
    Ok(manifest.objects()[0].at("v").clone())
}

#[test]
fn words_mean_what_they_mean_to_kubectl() {
    let words = "0644, 0o17, 0x1F, -0b11, 1_000, 089, 1e3, .5, 1.0, on, No, y, oN, ~, 1:30, 2001-02-03, 1.2.3, '0644', !!str 1";
    assert_eq!(
        read(&format!("v: [{words}]")).unwrap(),
        json!([
            420,
            15,
            31,
            -3,
            1000,
            89,
            1000,
            0.5,
            1,
            true,
            false,
            true,
            "oN",
            null,
            "1:30",
            "2001-02-03",
            "1.2.3",
            "0644",
            "1"
        ])
    );
    assert_eq!(read("v: {on: 1, 010: 2}").unwrap(), json!({"true": 1, "8": 2}));
}

#[test]
fn anchors_and_merges_are_expanded() {
    let text = "a: &a {p: 1, q: 1}\nb: &b {q: 2, r: 2}\nv:\n  <<: [*a, *b]\n  r: 3\n  s: *a\n";
    assert_eq!(read(text).unwrap(), json!({"p": 1, "q": 1, "r": 3, "s": {"p": 1, "q": 1}}));
}

#[test]
fn a_mistake_names_its_line_in_the_whole_file() {
    assert!(read("v: 1\n---\nkind: B\nv: [1,\nw: }\n").unwrap_err().starts_with("line 6: "));
    assert!(read("v: {{ .Values.v }}").unwrap_err().contains("is this a template?"));
    assert!(read("---\n- 1\n").unwrap_err().contains("document 2 is not a Kubernetes object"));
}

#[test]
fn a_document_cannot_exhaust_the_memory_or_the_stack() {
    let level = |n: usize| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    let bomb = format!("a0: &a0 lol\n{}", (1..30).map(level).collect::<String>());
    assert!(read(&bomb).unwrap_err().contains("aliases stand for too much"));
    assert!(read(&format!("v:\n  {}1", "- ".repeat(100_000))).is_err());
    assert!(read("v: &v [*v]").is_err());
}

#[test]
fn what_does_not_change_keeps_its_text_and_what_does_keeps_its_comments() {
    let mut manifest =
        Manifest::parse(b"# mine\r\nkind: A # one\r\n--- # next\r\n# licence\rkind: B\rmode: 0644\r\n")
            .unwrap();
    manifest.objects()[1].set("metadata.name", "on");
    assert_eq!(
        manifest.render(),
        "# mine\nkind: A # one\n---\n# next\n# licence\nkind: B\nmode: 420\nmetadata:\n  name: \"on\"\n"
    );
}

#[test]
fn comments_follow_their_keys_and_items_through_an_edit() {
    let text = "kind: A
env: # all
# the first
- name: a # its name
  value: 'no # comment'
- {name: b} # flow
gone: 1 # was here
run: | # a script
  # of the shell
  x # too
# of the last
words: [p, # one
  q]
# the end
";
    let mut manifest = Manifest::parse(text.as_bytes()).unwrap();
    manifest.objects()[0].edit_list("env", |entries| entries.insert(0, json!({"name": "new"})));
    manifest.objects()[0].delete("gone");
    let expected = r#"# was here
kind: A
env: # all
  - name: new
  # the first
  - name: a # its name
    value: "no # comment"
  - name: b # flow
run: | # a script
  # of the shell
  x # too
# of the last
words:
  - p # one
  - q
# the end
"#;
    assert_eq!(manifest.render(), expected);
}

#[test]
fn json_lists_and_utf_16_are_read() {
    let json = r#"{"kind": "List", "items": [{"kind": "A"}, {"kind": "B"}]} {"kind": "C"}"#;
    let wide: Vec<u8> = format!("\u{feff}{json}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [json.as_bytes(), &wide, Manifest::parse(&wide).unwrap().render().as_bytes()] {
        let mut manifest = Manifest::parse(bytes).unwrap();
        assert_eq!(manifest.objects().iter().map(|object| object.kind()).collect::<String>(), "ABC");
    }
}

#[test]
fn any_text_that_is_written_reads_back_the_same() {
    let mut rng = fastrand::Rng::with_seed(5);
    let pieces = [
        "a", "on", "0", "7", "-", "--", "---", " ", "\n", "\n", "\t", "\r", ":", "#", "'", "\"", "\\", "<<",
        "é", "\u{85}", "\u{2028}", "$(A)", "*", "|", ".", "e",
    ];
    for _ in 0..20_000 {
        let text: String = (0..rng.usize(..6)).filter_map(|_| rng.choice(pieces)).collect();
        let value = json!({"kind": "A", "v": [text, [text], {&text: text}, {}, []], "w": text});
        let written = Manifest::of(vec![value.clone()]).render();
        let mut again = Manifest::parse(written.as_bytes()).unwrap_or_else(|why| panic!("{why}:\n{written}"));
        assert_eq!(*again.objects()[0], value, "{written}");
    }
}
