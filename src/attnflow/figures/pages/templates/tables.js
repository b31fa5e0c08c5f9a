// Gives a saved page's long tables a filter, and headings that sort.
for (const table of document.querySelectorAll("table[data-sortable]")) {
  const body = table.tBodies[0];
  const rows = [...body.rows];
  const bar = document.createElement("p");
  bar.innerHTML = '<label>Filter <input type="search"></label> <output class="note"></output>';
  table.parentElement.before(bar);

  bar.querySelector("input").addEventListener("input", ({ target }) => {
    const terms = target.value.toLowerCase().split(/\s+/);
    for (const row of rows) {
      const text = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
      row.hidden = !terms.every((term) => text.includes(term));
    }
    bar.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows`;
  });

  for (const heading of table.tHead.querySelectorAll("th")) {
    const button = document.createElement("button");
    button.append(...heading.childNodes);
    heading.append(button);
    button.addEventListener("click", () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      for (const other of heading.parentElement.cells) other.ariaSort = null;
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      const compare = (...pair) => {
        const [a, b] = pair.map((row) => row.cells[heading.cellIndex]);
        if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent; // Empty cells come last.
        if (a.dataset.number) return sign * (a.dataset.number - b.dataset.number);
        return sign * a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
      };
      body.append(...[...rows].sort(compare));
    });
  }
}
