"""Write wines.csv, sample input for the command line: 178 Italian wines, from the copy that scikit-learn ships.

The data is by M. Forina and others, through the UCI Machine Learning Repository.
"""

from sklearn.datasets import load_wine

wines = load_wine(as_frame=True)
wines.data.assign(cultivar=wines.target.map(dict(enumerate("ABC")))).to_csv("wines.csv", index_label="id")
