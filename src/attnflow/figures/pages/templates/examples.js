const { heads, levels, colours, sentences } = JSON.parse(document.getElementById("example-data").textContent);
const choices = {
  sentence: sentences.map(({ sentence, text }) => `${sentence}: ${text}`),
  head: heads,
  level: [...Array(levels).keys()],
};
const chosen = (name) => document.getElementById(name).selectedIndex;

function show() {
  const example = sentences[chosen("sentence")];
  const start = (chosen("head") * levels + chosen("level")) * example.tokens.length;
  const row = (name) => example[name].slice(start, start + example.tokens.length);
  // One scale for both rows, so that they can be compared.
  const darkest = Math.max(...row("attention"), ...row("flow")) || 1;
  for (const name of ["attention", "flow"]) {
    const shares = row(name);
    const tokens = example.tokens.map((token, position) => {
      const element = document.createElement("bdi");
      element.textContent = token;
      element.title = `${(100 * shares[position]).toFixed(2)}%`;
      element.style.background = `color-mix(in srgb, ${colours[name]} ${65 * Math.sqrt(shares[position] / darkest)}%, white)`;
      return element;
    });
    document.getElementById(name).replaceChildren(...(shares[0] === null ? ["None on this level."] : tokens));
  }
}

for (const [name, labels] of Object.entries(choices)) {
  const select = document.getElementById(name);
  select.append(...labels.map((label) => new Option(label)));
  select.addEventListener("change", show);
}
show();
