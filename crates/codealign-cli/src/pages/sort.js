// A click on a heading sorts its table, and a second click reverses it. Rows of sums stay last.
for (const heading of document.querySelectorAll("th")) {
  heading.querySelector("button").addEventListener("click", () => {
    const table = heading.closest("table");
    const isNumber = heading.classList.contains("number");
    const was = heading.getAttribute("aria-sort");
    const descends = was ? was === "ascending" : isNumber;
    const text = (row) => row.cells[heading.cellIndex].textContent;
    const value = (row) => {
      const word = text(row).replaceAll(",", "");
      return (word.startsWith("0x") ? Number(word) : parseFloat(word)) || 0;
    };
    const compare = isNumber ? (a, b) => value(a) - value(b) : (a, b) => text(a).localeCompare(text(b));
    const isSum = (row) => /^(TOTAL|\[[\d,]+ others\])$/.test(row.lastElementChild.textContent);
    const rows = [...table.tBodies[0].rows];
    const sorted = rows.filter((row) => !isSum(row)).sort((a, b) => (descends ? -1 : 1) * compare(a, b));
    for (const row of [...sorted, ...rows.filter(isSum)]) table.tBodies[0].append(row);
    for (const other of table.querySelectorAll("th")) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", descends ? "descending" : "ascending");
  });
}
